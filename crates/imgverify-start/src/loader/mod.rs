//! Where glibc's loader and musl's look for a library.

pub(crate) mod ldcache;
mod libraries;
mod symbols;
mod variants;

use std::{collections::HashMap, sync::Arc};

use bstr::ByteSlice;
use imgverify_engine::{fs::path, layer::program::Elf};

use crate::kernel::machine;

/// Names that musl's loader answers itself.
const MUSL_OWN: [&str; 7] =
    ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];
const MUSL_FOLDERS: &[u8] = b"/lib:/usr/local/lib:/usr/lib";
/// For a loader whose own list cannot be read, its own folder and those of every common distribution.
const USUAL_FOLDERS: [&str; 7] =
    ["$ORIGIN", "/lib64", "/usr/lib64", "/lib", "/usr/lib", "/$LIB", "/usr/$LIB"];

/// A program or library that has been loaded.
#[derive(Clone)]
pub(crate) struct Object {
    /// The path as the loader found it, whose folder is `$ORIGIN`.
    pub(crate) path: Vec<u8>,
    pub(crate) elf: Elf,
    /// The object that first needed it.
    pub(crate) parent: Option<usize>,
}

#[derive(Clone, Default)]
pub(crate) struct Loader {
    pub(crate) musl: bool,
    /// The program has gained rights, and so the loader does not trust its caller.
    pub(crate) secure: bool,
    pub(crate) library_path: String,
    /// The subfolders in which to look first, for builds for certain CPUs.
    pub(crate) variants: &'static [&'static str],
    folders: Vec<Vec<u8>>,
    cache: Arc<[u8]>,
    pub(crate) objects: Vec<Object>,
    /// Objects by every name that they answer to.
    pub(crate) names: HashMap<Vec<u8>, usize>,
}

impl Loader {
    /// musl's loader, with its path file if there is one.
    pub(crate) fn musl(path_file: Option<&[u8]>) -> Self {
        let folders = musl_folders(path_file.unwrap_or(MUSL_FOLDERS)).collect();
        Self { musl: true, folders, ..Self::default() }
    }

    /// glibc's loader, which is `own` and has these built-in `folders`.
    pub(crate) fn glibc(own: &Object, mut folders: Vec<Vec<u8>>, cache: Arc<[u8]>) -> Self {
        if folders.is_empty() {
            folders =
                USUAL_FOLDERS.iter().flat_map(|entry| expand(entry.as_bytes(), own)).collect();
        }
        Self { folders, cache, ..Self::default() }
    }

    /// Whether `name` needs no search.
    pub(crate) fn has(&self, name: &[u8]) -> bool {
        self.names.contains_key(name)
            || (self.musl && MUSL_OWN.iter().any(|own| name.starts_with_str(own)))
    }

    /// `objects[index]`, the object that needed it, and so on up to the program.
    pub(crate) fn ancestry(&self, index: usize) -> impl Iterator<Item = &Object> {
        std::iter::successors(self.objects.get(index), |object| self.objects.get(object.parent?))
    }

    /// An upper bound on the cost, in bytes, of [`Self::candidates`].
    pub(crate) fn cost_of_search(&self, index: usize, name: &[u8]) -> usize {
        let of_list = |list: &[u8], object: &Object| {
            let count = |wanted: &[u8]| list.iter().filter(|byte| wanted.contains(byte)).count();
            let (entries, variables) = (1 + count(b":;\n"), count(b"$"));
            let builds = if variables == 0 { 1 } else { 3 };
            builds * (list.len() + entries * (16 + name.len()) + variables * object.path.len())
        };
        let mut cost = self.cache.len() / 32 + of_list(name, &self.objects[index]);
        cost += of_list(self.library_path.as_bytes(), &self.objects[0]);
        for object in self.ancestry(index) {
            let lists = [&object.elf.rpath, &object.elf.runpath].into_iter().flatten();
            cost += 4 + lists.map(|list| of_list(list, object)).sum::<usize>();
        }
        cost + self.folders.iter().map(|folder| 16 + folder.len() + name.len()).sum::<usize>()
    }

    /// Where to look for `name` on behalf of `objects[index]`, in order.
    pub(crate) fn candidates(&self, index: usize, name: &[u8]) -> Vec<Vec<u8>> {
        match (self.musl, name.contains(&b'/')) {
            (true, true) => vec![name.into()],
            (true, false) => self.musl_candidates(index, name),
            (false, true) => expand(name, &self.objects[index]),
            (false, false) => self.glibc_candidates(index, name),
        }
    }

    fn musl_candidates(&self, index: usize, name: &[u8]) -> Vec<Vec<u8>> {
        let mut folders: Vec<_> = musl_folders(self.library_path.as_bytes()).collect();
        for object in self.ancestry(index) {
            let Some(list) = object.elf.runpath.as_ref().or(object.elf.rpath.as_ref()) else {
                continue;
            };
            if self.distrusts_origin(object) && list.contains(&b'$') {
                continue;
            }
            let list = substitute(list, "ORIGIN", origin(object));
            // Any other variable voids the whole list.
            if !list.contains(&b'$') {
                folders.extend(musl_folders(&list));
            }
        }
        folders.iter().chain(&self.folders).map(|folder| path::join(folder, name)).collect()
    }

    /// Anyone can put a hard link to the program into a folder of their own.
    fn distrusts_origin(&self, object: &Object) -> bool {
        self.secure && object.path == self.objects[0].path
    }

    /// The folders of an RPATH, a RUNPATH or `LD_LIBRARY_PATH` that glibc searches for `object`.
    fn glibc_folders(&self, list: &[u8], object: &Object) -> Vec<Vec<u8>> {
        let mut folders = Vec::new();
        if list.is_empty() {
            return folders;
        }
        let is_built_in = |folder: &[u8]| {
            self.folders.iter().any(|own| path::within(&path::rooted(folder), &path::rooted(own)))
        };
        for entry in list.split_str(":") {
            let mut expanded = expand(if entry.is_empty() { b"." } else { entry }, object);
            if self.distrusts_origin(object) && entry.contains_str("ORIGIN") && entry[0] == b'$' {
                expanded.retain(|folder| is_built_in(folder));
            }
            folders.extend(expanded);
        }
        folders
    }

    fn glibc_candidates(&self, index: usize, name: &[u8]) -> Vec<Vec<u8>> {
        let requester = &self.objects[index];
        let mut folders = Vec::new();
        if requester.elf.runpath.is_none() {
            for object in self.ancestry(index).filter(|object| object.elf.runpath.is_none()) {
                folders.extend(
                    self.glibc_folders(object.elf.rpath.as_deref().unwrap_or_default(), object),
                );
            }
        }
        let library_path = self.library_path.replace(';', ":");
        folders.extend(self.glibc_folders(library_path.as_bytes(), &self.objects[0]));
        let runpath = requester.elf.runpath.as_deref().unwrap_or_default();
        folders.extend(self.glibc_folders(runpath, requester));

        let inside = |folder: &Vec<u8>| path::join(folder, name);
        let mut candidates: Vec<_> = folders.iter().map(inside).collect();
        for cached in ldcache::lookup(&self.cache, name) {
            let in_default_folder = self.folders.iter().any(|folder| cached.starts_with(folder));
            if !(requester.elf.no_default_paths && in_default_folder) {
                candidates.push(cached.to_vec());
            }
        }
        if !requester.elf.no_default_paths {
            candidates.extend(self.folders.iter().map(inside));
        }
        candidates
    }
}

/// The CPU in the name of musl's loader, if the loader called `name` is musl's.
pub(crate) fn musl_cpu<'a>(name: &'a [u8], loader: &'a Object) -> Option<&'a [u8]> {
    let mut names = vec![name, &loader.path];
    // Alpine's gcompat puts a stub that needs musl in the place of glibc's loader.
    names.extend(loader.elf.interpreter.as_deref());
    names.extend(loader.elf.needed.iter().map(Vec::as_slice));
    names.into_iter().find_map(|name| {
        let name = path::split(name).1;
        name.strip_prefix(b"ld-musl-").or(name.strip_prefix(b"libc.musl-"))?.split_str(".").next()
    })
}

fn origin(object: &Object) -> &[u8] {
    path::absolute(path::split(&object.path).0)
}

fn substitute(text: &[u8], variable: &str, value: &[u8]) -> Vec<u8> {
    text.replace(format!("${{{variable}}}"), value).replace(format!("${variable}"), value)
}

fn musl_folders(list: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    list.split(|byte| b":\n".contains(byte)).filter(|entry| !entry.is_empty()).map(<[u8]>::to_vec)
}

/// glibc's variables. `$LIB` and `$PLATFORM` depend on its build and on the CPU, so each value is tried.
fn expand(text: &[u8], object: &Object) -> Vec<Vec<u8>> {
    let text = substitute(text, "ORIGIN", origin(object));
    if !text.contains(&b'$') {
        return vec![text];
    }
    let (cpu, triplet) = match &*machine::architecture(object.elf.target) {
        "amd64" => ("x86_64", "x86_64-linux-gnu"),
        "386" => ("i686", "i386-linux-gnu"),
        "arm64" => ("aarch64", "aarch64-linux-gnu"),
        "arm" => ("v7l", "arm-linux-gnueabihf"),
        "ppc64le" => ("power9", "powerpc64le-linux-gnu"),
        "s390x" => ("z15", "s390x-linux-gnu"),
        _ => ("riscv64", "riscv64-linux-gnu"),
    };
    let text = substitute(&text, "PLATFORM", cpu.as_bytes());
    [&format!("lib/{triplet}"), "lib64", "lib"]
        .map(|lib| substitute(&text, "LIB", lib.as_bytes()))
        .into()
}
