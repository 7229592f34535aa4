//! The kubelet's credential provider plugins, through which a cloud's nodes pull.

use std::{
    collections::{BTreeMap, HashMap},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    time::Instant,
};

use imgverify_engine::{
    Result, Run,
    fs::files::Files,
    run::{error, parallel::lock},
    source::ProviderPaths,
};
use serde::Deserialize;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::{
    docker::AuthFile,
    login::{Credential, Login},
    pattern::Pattern,
    program,
};
use crate::{decode, repository};

/// What systemd gives a service.
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Deserialize)]
struct ConfigFile {
    providers: Vec<Settings>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    name: String,
    match_images: Vec<String>,
    default_cache_duration: Option<String>,
    api_version: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TokenAttributes {
    require_service_account: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Response {
    kind: String,
    cache_key_type: String,
    cache_duration: Option<String>,
    auth: Option<BTreeMap<String, Login>>,
}

pub struct Provider {
    settings: Settings,
    /// The host, and the program's path on it.
    files: Files,
    program: PathBuf,
    /// The kubelet's variables, which a plugin inherits.
    environment: BTreeMap<String, String>,
    /// By image, by registry, or under the empty key for all, as each answer asked.
    answers: Mutex<HashMap<String, Answer>>,
}

struct Answer {
    credentials: Result<AuthFile, String>,
    /// `None` is never.
    expires: Option<Instant>,
}

/// Reads the kubelet's config, which is a file or a folder of files.
pub fn read(
    files: &Files,
    paths: &ProviderPaths,
    environment: &BTreeMap<String, String>,
) -> Result<Vec<Provider>> {
    let mut configs = files.list(&paths.config);
    configs.retain(|file| {
        file.extension().is_some_and(|end| ["json", "yaml", "yml"].iter().any(|own| end == *own))
    });
    if configs.is_empty() {
        configs.push(paths.config.clone());
    }
    let mut providers = Vec::new();
    for config in configs {
        let text = files.read_text(&config).map_err(error::reading(&config))?;
        if !files.locate(&config).is_some_and(|found| is_protected(&found)) {
            let problem = "another user can change it, so its plugins are not run";
            return Err(error::input(config.display(), problem));
        }
        let documents: Vec<ConfigFile> = decode::yaml(&config, &text, DuplicateKeyPolicy::Error)?;
        for settings in documents.into_iter().flat_map(|document| document.providers) {
            if settings.name.contains('/') {
                return Err(error::input(config.display(), "a provider's name has a slash"));
            }
            let (files, program) = (files.clone(), paths.programs.join(&settings.name));
            providers.push(Provider {
                settings,
                files,
                program,
                environment: environment.clone(),
                answers: Mutex::default(),
            });
        }
    }
    Ok(providers)
}

/// Whether only root and this user can change the file, or put another in its place.
fn is_protected(path: &Path) -> bool {
    const STICKY: u32 = 0o1000;
    path.ancestors().filter(|part| *part != "").all(|part| {
        let Ok(found) = part.metadata() else { return false };
        let trusted_owner = [0, rustix::process::geteuid().as_raw()].contains(&found.uid());
        let trusted_group = [0, rustix::process::getegid().as_raw()].contains(&found.gid());
        let others_write = if trusted_group { 0o002 } else { 0o022 };
        let sticky_folder = found.is_dir() && found.mode() & STICKY != 0;
        trusted_owner && (sticky_folder || found.mode() & others_write == 0)
    })
}

impl Provider {
    /// The credentials for the repository `path` on `host`. It runs only if its patterns match.
    pub fn credentials(
        &self,
        run: &Run,
        host: &str,
        path: &str,
    ) -> Result<Vec<Credential>, String> {
        let mut patterns = self.settings.match_images.iter();
        if !patterns.any(|pattern| Pattern::new(pattern).matches(host, path)) {
            return Ok(Vec::new());
        }
        let registry = repository::canonical(host);
        let image = format!("{registry}/{path}");
        // The lock is held while it runs, so that workers share one answer.
        let mut answers = lock(&self.answers);
        answers.retain(|_, answer| answer.expires.is_none_or(|time| time > Instant::now()));
        let known = [image.as_str(), registry, ""].iter().find_map(|key| answers.get(*key));
        let credentials = match known {
            Some(answer) => answer.credentials.clone(),
            None => {
                let (key, answer) = self.ask(run, registry, &image);
                let credentials = answer.credentials.clone();
                if run.proceed().is_ok() {
                    answers.insert(key, answer);
                }
                credentials
            }
        };
        Ok(credentials?.stored(host, path))
    }

    /// Runs the plugin, and returns its answer with the key under which to keep that.
    fn ask(&self, run: &Run, registry: &str, image: &str) -> (String, Answer) {
        let source = format!("the credential provider {}", self.settings.name);
        let response = match self.execute(run, image) {
            Ok(response) => response,
            Err(problem) => {
                // A plugin that hangs must not hold up each image for a minute.
                let credentials = Err(format!("{source} {problem}"));
                return (registry.into(), Answer { credentials, expires: None });
            }
        };
        let key = match response.cache_key_type.as_str() {
            "Global" => "",
            "Registry" => registry,
            _ => image,
        };
        let duration = response.cache_duration.as_ref();
        let duration = duration.or(self.settings.default_cache_duration.as_ref());
        let duration = duration.and_then(|text| text.parse::<jiff::SignedDuration>().ok());
        let logins = response.auth.iter().flatten().map(|(key, login)| (key.as_str(), login));
        let answer = Answer {
            credentials: AuthFile::from_logins(&source, logins).map_err(|error| error.to_string()),
            expires: Instant::now().checked_add(duration.unwrap_or_default().unsigned_abs()),
        };
        (key.into(), answer)
    }

    fn execute(&self, run: &Run, image: &str) -> Result<Response, String> {
        let settings = &self.settings;
        if settings.token_attributes.as_ref().is_some_and(|token| token.require_service_account) {
            return Err("needs the token of a pod's service account".into());
        }
        let found = self.files.locate(&self.program).ok_or("is not installed")?;
        if !is_protected(&found) {
            return Err("can be changed by another user, so it is not run".into());
        }
        let mut command = Command::new(&self.program);
        if let Some(root) = self.files.mounted_at() {
            program::change_root(&mut command, root)?;
            // This process's own names the folders of its image.
            command.env("PATH", HOST_PATH);
        }
        command.envs(&self.environment);
        command.args(settings.args.iter().flatten());
        for variable in settings.env.iter().flatten() {
            command.env(&variable.name, &variable.value);
        }
        let request = serde_json::json!({
            "kind": "CredentialProviderRequest",
            "apiVersion": settings.api_version,
            "image": image,
        });
        let (status, output) = program::run(run, &mut command, &format!("{request}\n"))?;
        if !status.success() {
            return Err(format!("failed with {status}"));
        }
        match serde_json::from_slice::<Response>(&output) {
            Ok(response) if response.kind == "CredentialProviderResponse" => Ok(response),
            _ => Err("gave an invalid answer".into()),
        }
    }
}
