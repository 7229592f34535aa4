//! What the loader does: the closure of needed libraries, by glibc's rules or by musl's.

use std::{collections::HashMap, sync::Arc};

use bstr::ByteSlice;

use super::{
    Halt, Reason, Step,
    access::READ,
    container::{Container, Refusal},
    ldcache,
};
use crate::{
    Code,
    layer::program::Elf,
    path,
    report::Draft,
    rootfs::view::{Stop, Unreadable},
};

/// Names that musl's loader answers itself.
const MUSL_OWN: [&str; 7] =
    ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];
/// Driver libraries that the NVIDIA runtime adds to a container as it starts.
const INJECTED: [&str; 4] = ["libcuda.so", "libnvidia-", "libnvcuvid.so", "libnvoptix.so"];
/// For a loader whose own list cannot be read, the folders of every common distribution.
const USUAL_FOLDERS: &str = "/lib64:/usr/lib64:/lib:/usr/lib:/$LIB:/usr/$LIB";
/// glibc prefers these below each folder, on a CPU that is new enough.
const HWCAPS: [&str; 4] =
    ["", "/glibc-hwcaps/x86-64-v2", "/glibc-hwcaps/x86-64-v3", "/glibc-hwcaps/x86-64-v4"];
/// A bound on the work that a hostile program can ask for.
const PATHS_LOOKED_AT: usize = 1_000_000;

/// A program or library that has been loaded.
struct Object {
    /// The path as the loader found it, whose folder is `$ORIGIN`.
    path: Vec<u8>,
    elf: Elf,
    /// The object that first needed it.
    parent: Option<usize>,
}

struct Loader {
    musl: bool,
    /// Setuid or the like: the environment is not trusted.
    secure: bool,
    folders: Vec<Vec<u8>>,
    cache: Arc<[u8]>,
    objects: Vec<Object>,
    /// Objects by every name that they answer to.
    names: HashMap<Vec<u8>, usize>,
}

impl Loader {
    fn ancestry(&self, index: usize) -> impl Iterator<Item = &Object> {
        std::iter::successors(self.objects.get(index), |object| self.objects.get(object.parent?))
    }

    /// Where to look for `name` on behalf of `objects[index]`, in order.
    fn candidates(&self, index: usize, name: &[u8], library_path: &str) -> Vec<Vec<u8>> {
        let requester = &self.objects[index];
        if name.contains(&b'/') {
            return if self.musl { vec![name.into()] } else { expand(name, requester) };
        }
        let library_path = if self.secure { b"" } else { library_path.as_bytes() };
        let mut folders = Vec::new();
        if self.musl {
            folders.extend(musl_folders(library_path));
            for object in self.ancestry(index) {
                let list = object.elf.runpath.as_ref().or(object.elf.rpath.as_ref());
                let list = list.map(|list| substitute(list, "ORIGIN", origin(object)));
                // Any other variable voids the whole list.
                folders.extend(
                    list.filter(|list| !list.contains(&b'$'))
                        .iter()
                        .flat_map(|list| musl_folders(list)),
                );
            }
            return folders
                .iter()
                .chain(&self.folders)
                .map(|folder| path::join(folder, name))
                .collect();
        }

        let mut add = |list: &[u8], object: &Object| {
            let entries = list.split_str(":").filter(|_| !list.is_empty());
            folders.extend(
                entries
                    .flat_map(|entry| expand(if entry.is_empty() { b"." } else { entry }, object)),
            );
        };
        for object in self
            .ancestry(index)
            .filter(|object| requester.elf.runpath.is_none() && object.elf.runpath.is_none())
        {
            add(object.elf.rpath.as_deref().unwrap_or_default(), object);
        }
        add(&library_path.replace(";", ":"), &self.objects[0]);
        add(requester.elf.runpath.as_deref().unwrap_or_default(), requester);

        let inside =
            |folder: &Vec<u8>| HWCAPS.map(|level| [folder, level.as_bytes(), b"/", name].concat());
        let allowed = |found: &&[u8]| {
            !requester.elf.no_default_paths
                || !self.folders.iter().any(|folder| found.starts_with(folder))
        };
        let cached = ldcache::lookup(&self.cache, name).filter(allowed).map(<[u8]>::to_vec);
        let built_in = self.folders.iter().filter(|_| !requester.elf.no_default_paths);
        folders.iter().flat_map(inside).chain(cached).chain(built_in.flat_map(inside)).collect()
    }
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
    let (cpu, triplet) = match &*super::machine::architecture(object.elf.target) {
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

impl Container<'_> {
    /// Loads all that the program at `real` needs, with the loader that it calls `loader_name`.
    pub(super) fn load_libraries(
        &mut self,
        real: &[u8],
        elf: &Elf,
        loader_name: &[u8],
        loader_path: &[u8],
        secure: bool,
    ) -> Result<(), Halt> {
        let loader_elf = self.view.program(loader_path)?.elf.clone().unwrap_or_default();
        let mut loader = self.prepare_loader(loader_name, loader_path, &loader_elf, secure)?;
        for name in [loader_name, path::split(loader_name).1]
            .into_iter()
            .chain(loader_elf.soname.as_deref())
        {
            loader.names.insert(name.into(), 1);
        }
        loader.objects.push(Object { path: real.into(), elf: elf.clone(), parent: None });
        loader.objects.push(Object {
            path: loader_path.into(),
            elf: Elf { needed: Vec::new(), ..loader_elf },
            parent: None,
        });

        // Breadth first, as both loaders go.
        let mut index = 0;
        while let Some(object) = loader.objects.get(index) {
            for name in object.elf.needed.clone() {
                let answers =
                    |starts: &[&str]| starts.iter().any(|start| name.starts_with_str(start));
                if loader.names.contains_key(&name) || (loader.musl && answers(&MUSL_OWN)) {
                    continue;
                }
                let (path, elf) = match self.find_library(&loader, index, &name) {
                    Err(Halt::Volume) => continue,
                    Err(Halt::Fails(_)) if answers(&INJECTED) => continue,
                    found => found?,
                };
                for name in [name].into_iter().chain(elf.soname.clone().filter(|_| !loader.musl)) {
                    loader.names.entry(name).or_insert(loader.objects.len());
                }
                loader.objects.push(Object { path, elf, parent: Some(index) });
            }
            index += 1;
        }
        if loader.musl { Ok(()) } else { self.check_versions(&loader) }
    }

    fn prepare_loader(
        &mut self,
        name: &[u8],
        real: &[u8],
        elf: &Elf,
        secure: bool,
    ) -> Result<Loader, Halt> {
        // Alpine's gcompat puts a stub that needs musl in the place of glibc's loader.
        let names = [name, real]
            .into_iter()
            .chain(elf.interpreter.as_deref())
            .chain(elf.needed.iter().map(Vec::as_slice));
        let musl = names.map(|name| path::split(name).1).find_map(|name| {
            name.strip_prefix(b"ld-musl-")
                .or(name.strip_prefix(b"libc.musl-"))?
                .split_str(".")
                .next()
        });
        let mut text = |path: &[u8]| match self.open(path, READ)? {
            Ok((real, _)) => Ok::<_, Halt>(Some(self.view.text(&real)?)),
            Err(_) => Ok(None),
        };
        let (folders, cache) = if let Some(cpu) = musl {
            let prefix = path::split(path::split(name).0).0;
            let list = text(&[prefix, b"/etc/ld-musl-", cpu, b".path"].concat())?;
            (
                musl_folders(list.as_deref().unwrap_or(b"/lib:/usr/local/lib:/usr/lib")).collect(),
                None,
            )
        } else {
            let cache = text(b"/etc/ld.so.cache")?;
            let mut folders = ldcache::built_in_folders(&self.view.text(real)?);
            if folders.is_empty() {
                let own = Object { path: real.into(), elf: elf.clone(), parent: None };
                folders = ["$ORIGIN"]
                    .into_iter()
                    .chain(USUAL_FOLDERS.split(':'))
                    .flat_map(|entry| expand(entry.as_bytes(), &own))
                    .collect();
            }
            (folders, cache)
        };
        let (objects, names) = Default::default();
        Ok(Loader {
            musl: musl.is_some(),
            secure,
            folders,
            cache: cache.unwrap_or_default(),
            objects,
            names,
        })
    }

    fn find_library(
        &mut self,
        loader: &Loader,
        index: usize,
        name: &[u8],
    ) -> Result<(Vec<u8>, Elf), Halt> {
        let requester = &loader.objects[index];
        let symptom = |glibc: &str, musl: &str| match loader.musl {
            true => format!(
                "Error loading shared library {}: {musl} (needed by {})",
                name.as_bstr(),
                requester.path.as_bstr()
            ),
            false => format!("error while loading shared libraries: {}: {glibc}", name.as_bstr()),
        };
        let subject = format!("the library {}", name.as_bstr());
        let (mut refused, mut near_miss, mut volume) = (None, None, false);
        for candidate in loader.candidates(index, name, &self.workload.library_path) {
            if self.touched.len() > PATHS_LOOKED_AT {
                return Err(Unreadable::new("its libraries take too many look-ups").into());
            }
            let real = match self.open(&candidate, READ)? {
                Ok((real, _)) => real,
                Err(refusal) => {
                    match refusal {
                        Refusal::Volume => volume = true,
                        Refusal::Unresolved(Stop::Absent(at)) => {
                            near_miss =
                                near_miss.or_else(|| self.near_miss(&path::rooted(&candidate), &at))
                        }
                        // It opens, and then cannot be read.
                        Refusal::NotAFile(..) => {
                            refused = Some((candidate, refusal));
                            break;
                        }
                        _ if refused.is_none() && self.exists(&candidate) => {
                            refused = Some((candidate, refusal))
                        }
                        _ => {}
                    }
                    continue;
                }
            };
            let file = self.view.program(&real)?;
            let (state, text) = match &file.elf {
                Some(elf) if elf.target != requester.elf.target && !loader.musl => {
                    near_miss = Some(format!(
                        "{} is for {}",
                        path::show(&real),
                        super::machine::architecture(elf.target)
                    ));
                    continue;
                }
                Some(elf) if elf.target != requester.elf.target => ("is for another CPU", ""),
                Some(elf) if elf.loadable && !elf.cut => return Ok((candidate, elf.clone())),
                Some(_) => ("is cut off", "cannot map the file, or SIGBUS"),
                None if file.head.is_empty() => ("is empty", "file too short"),
                None => ("is not an ELF file", "invalid ELF header"),
            };
            self.retrace(loader, index, name);
            let draft = Draft::new(Code::LibraryMissing, format!("{subject} {state}")).path(&real);
            return Err(self.fail(
                Reason::Format.of(&real),
                draft.symptom(symptom(text, "Exec format error")).fix("build the image again"),
                state,
            ));
        }
        if volume {
            return Err(Halt::Volume);
        }
        self.retrace(loader, index, name);
        let unopened =
            |errno: &str| symptom(&format!("cannot open shared object file: {errno}"), errno);
        if let Some((candidate, refusal)) = refused {
            return Err(self.refuse(
                &subject,
                &candidate,
                &refusal,
                "read",
                [Code::LibraryMissing; 2],
                unopened("Permission denied"),
            ));
        }
        let draft = Draft::new(Code::LibraryMissing, format!("{subject} is not found"))
            .symptom(unopened("No such file or directory"))
            .fix("add the library to the image; if it is there, add its folder to LD_LIBRARY_PATH or run ldconfig in the build");
        let outside = || {
            self.view.find(name).map(|found| {
                format!("{} exists, outside the loader's search path", found.as_bstr())
            })
        };
        Err(self
            .fail(Reason::NotFound.of(name), draft, "not found")
            .or_cause(|| near_miss.or_else(outside)))
    }

    /// glibc refuses a library that has symbol versions, but not the one that is required.
    fn check_versions(&mut self, loader: &Loader) -> Result<(), Halt> {
        for (index, object) in loader.objects.iter().enumerate() {
            for (name, version) in &object.elf.versions_needed {
                let Some(library) =
                    loader.names.get(name).and_then(|found| loader.objects.get(*found))
                else {
                    continue;
                };
                let defined = &library.elf.versions_defined;
                if !defined.is_empty() && !defined.contains(version) {
                    self.retrace(loader, index, name);
                    let (found, version) = (path::rooted(&library.path), version.as_bstr());
                    let draft = Draft::new(
                        Code::LibraryMissing,
                        format!("the library {} lacks the version {version}", name.as_bstr()),
                    )
                    .cause("the program was built against a newer library than the image has")
                    .symptom(format!(
                        "{}: version `{version}' not found (required by {})",
                        found.as_bstr(),
                        object.path.as_bstr()
                    ))
                    .fix("build on the same distribution release as the image's base");
                    return Err(self.fail(
                        Reason::Version.of(&found),
                        draft.path(&found),
                        "too old",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Adds the libraries that led to `name` to the way.
    fn retrace(&mut self, loader: &Loader, index: usize, name: &[u8]) {
        let libraries: Vec<_> =
            loader.ancestry(index).filter(|object| object.parent.is_some()).collect();
        for step in libraries.iter().rev().map(|object| path::split(&object.path).1).chain([name]) {
            self.step(Step::Library(step.into()));
        }
    }
}
