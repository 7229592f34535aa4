//! The options that several commands share.

use std::{env, num::NonZero, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use imgverify::{Code, Options, Platform};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Prometheus,
    Junit,
    Sarif,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// A platform that each image must have; repeatable [default: this machine's]
    #[arg(long, value_name = "OS/ARCH[/V]")]
    pub platform: Vec<Platform>,
    /// Images that must be present: one a line, as in k3s-images.txt
    #[arg(long, value_name = "FILE")]
    pub expect: Vec<PathBuf>,
    /// Report that finding as a note, with no effect on the exit status; repeatable
    #[arg(long, value_name = "CODE[=IMAGE]", value_parser = allowance)]
    pub allow: Vec<(Code, Option<String>)>,
    /// Report that finding, or every warning, as an error, unless --allow names it; repeatable
    #[arg(long, value_name = "CODE|warnings", value_parser = denial)]
    pub deny: Vec<Denial>,
    #[command(flatten)]
    pub cache: Cache,
    /// Read files from the disk, and check their cached pages too. This is the default
    #[arg(long, overrides_with = "no_direct")]
    direct: bool,
    /// Trust the page cache. That is faster, and misses rot beneath a cached file
    #[arg(long)]
    pub no_direct: bool,
    /// text, json, prometheus, junit or sarif [default: text; for watch, json]
    #[arg(long, hide_possible_values = true)]
    pub format: Option<Format>,
    /// Write the report to a file. It is replaced atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The most working threads [default: the CPUs that the cgroup allows]
    #[arg(long, short, value_name = "N")]
    pub jobs: Option<NonZero<usize>>,
    /// Print only the last line of a text report, and no progress
    #[arg(long, short, conflicts_with = "verbose")]
    pub quiet: bool,
    /// List every image, path and container
    #[arg(long, short)]
    pub verbose: bool,
}

impl Common {
    /// Adds `--allow` and `--deny` to `options`.
    pub fn with_severities(&self, mut options: Options) -> Options {
        for (code, image) in &self.allow {
            options = match image {
                Some(image) => options.allow_for(*code, image),
                None => options.allow(*code),
            };
        }
        for denial in &self.deny {
            options = match denial {
                Denial::Code(code) => options.deny(*code),
                Denial::Warnings => options.deny_warnings(),
            };
        }
        options
    }
}

#[derive(Args)]
pub struct Cache {
    /// The folder for verified layers' file lists, and the record of a node's images
    /// [env: IMGVERIFY_CACHE]
    /// [default: /var/cache/imgverify for root, else ~/.cache/imgverify]
    #[arg(long, value_name = "DIR", overrides_with = "no_cache")]
    cache: Option<PathBuf>,
    /// Read and write no cache
    #[arg(long)]
    no_cache: bool,
}

impl Cache {
    /// Whether the command line chooses the cache.
    pub fn is_named(&self) -> bool {
        self.no_cache || self.cache.is_some()
    }

    /// The cache's folder, unless there is to be none.
    pub fn folder(&self) -> Option<PathBuf> {
        if self.no_cache {
            return None;
        }
        match self.cache.clone().or(env::var_os("IMGVERIFY_CACHE").map(PathBuf::from)) {
            Some(folder) if folder.as_os_str().is_empty() => None,
            Some(folder) => Some(folder),
            None => Options::usual_cache(),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Denial {
    Code(Code),
    Warnings,
}

fn denial(text: &str) -> Result<Denial, imgverify::Error> {
    match text.trim().to_lowercase().as_str() {
        "warnings" | "warning" => Ok(Denial::Warnings),
        _ => text.parse().map(Denial::Code),
    }
}

fn allowance(text: &str) -> Result<(Code, Option<String>), imgverify::Error> {
    let (code, image) = text
        .split_once('=')
        .map_or((text, None), |(code, image)| (code, Some(image.trim().into())));
    Ok((code.parse()?, image))
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.parse::<jiff::Span>().ok();
    let duration = span.and_then(|span| {
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    });
    duration
        .filter(|duration: &Duration| !duration.is_zero())
        .ok_or("write a duration with its unit, such as 90s, 30m, 6h or 2d")
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    imgverify::text::parse_size(text).ok_or("give a number of bytes, such as 500M or 2Gi")
}

pub fn rate(text: &str) -> Result<NonZero<u64>, &'static str> {
    imgverify::text::parse_rate(text).ok_or("give a number of bytes above zero, such as 20M")
}
