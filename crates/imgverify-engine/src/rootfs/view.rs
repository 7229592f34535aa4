//! A root filesystem as a container sees it, and the one path resolver over it.

use std::sync::Arc;

use crate::{
    fs::path,
    layer::{
        keep::Request,
        meta::{Kind, Meta},
        program::{Program, busybox::Applets},
    },
};

/// Linux follows at most this many links in one lookup.
const LINKS: u32 = 40;

/// Something could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    pub why: String,
    /// Present if another pass over a layer would give it.
    pub request: Option<Box<Request>>,
}

impl Unreadable {
    pub fn new(why: impl Into<String>) -> Self {
        Self { why: why.into(), request: None }
    }
}

#[derive(Clone, Debug)]
pub struct Stat {
    pub kind: Kind,
    pub meta: Meta,
    /// A symlink's target.
    pub link: Vec<u8>,
}

/// The tree built from layers, or the tree on disk. Paths are rooted and free of symlinks.
pub trait View {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable>;
    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable>;
    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable>;

    /// The applets of the busybox program at `path`, if its table can be found.
    fn applets(&self, path: &[u8]) -> Result<Option<Applets>, Unreadable> {
        Ok(Applets::find(&self.text(path)?))
    }

    /// The names in a directory, if they can be had.
    fn list(&self, _directory: &[u8]) -> Option<Vec<Vec<u8>>> {
        None
    }

    /// The size of a regular file, if it can be had.
    fn size(&self, _path: &[u8]) -> Option<u64> {
        None
    }

    /// When the file on disk last changed, in nanoseconds since 1970.
    fn changed_at(&self, _path: &[u8]) -> Option<i128> {
        None
    }

    /// Some other path whose last name is `name`, if looking is cheap.
    fn find(&self, _name: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// The number, from 1, of the layer that deleted `path`.
    fn deleted_by(&self, _path: &[u8]) -> Option<usize> {
        None
    }
}

/// Why a path does not resolve. Each case has the rooted path at which the walk stopped.
#[derive(Clone, Debug)]
pub enum Stop {
    Absent(Vec<u8>),
    NotADirectory(Vec<u8>),
    Loop(Vec<u8>),
    Unsearchable(Vec<u8>, Stat),
    Unreadable(Unreadable),
}

/// What a resolver asks about each step.
pub trait Walker {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable>;

    fn may_search(&self, _directory: &Stat) -> bool {
        true
    }
}

impl<V: View + ?Sized> Walker for &V {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        View::stat(*self, path)
    }
}

/// Resolves `path` from the rooted directory `start` as the kernel does after a chroot: absolute
/// links restart at the root, and `..` stops there.
pub fn resolve(
    walker: &mut impl Walker,
    start: &[u8],
    path: &[u8],
) -> Result<(Vec<u8>, Stat), Stop> {
    let mut here = if path.starts_with(b"/") { Vec::new() } else { start.to_vec() };
    let steps = |path: &[u8]| {
        let trailing = path.ends_with(b"/").then(|| b".".to_vec());
        let names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        trailing.into_iter().chain(names.rev().map(<[u8]>::to_vec)).collect::<Vec<_>>()
    };
    let stat = |walker: &mut dyn Walker, path: &[u8]| {
        walker.stat(path).map_err(Stop::Unreadable)?.ok_or_else(|| Stop::Absent(path.to_vec()))
    };
    let (mut pending, mut links) = (steps(path), 0);
    let mut current = stat(walker, &here)?;
    while let Some(name) = pending.pop() {
        if current.kind != Kind::Directory {
            return Err(Stop::NotADirectory(here));
        } else if !walker.may_search(&current) {
            return Err(Stop::Unsearchable(here, current));
        }
        match &name[..] {
            b"." => continue,
            b".." => path::pop(&mut here),
            name => path::push(&mut here, name),
        }
        let next = stat(walker, &here)?;
        if next.kind != Kind::Symlink {
            current = next;
            continue;
        }
        links += 1;
        if links > LINKS {
            return Err(Stop::Loop(here));
        }
        pending.extend(steps(&next.link));
        path::pop(&mut here);
        if next.link.starts_with(b"/") {
            here.clear();
            current = stat(walker, &here)?;
        }
    }
    Ok((here, current))
}
