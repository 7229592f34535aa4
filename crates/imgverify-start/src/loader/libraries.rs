//! What the loader does: it finds the closure of needed libraries.

use std::sync::Arc;

use bstr::ByteSlice;
use imgverify_engine::{fs::path, layer::program::Elf, report::End, rootfs::view::Stop};

use super::{Loader, Object, ldcache, variants};
use crate::{
    container::{Container, Refusal},
    failure::{Halt, Reason, Step},
    kernel::{access::READ, machine},
    loader,
    problem::{Fault, Hint, LibraryFault, Need},
    workload::text::Text,
};

/// Driver libraries that the NVIDIA runtime adds to a container as it starts.
const NVIDIA_LIBRARIES: [&str; 4] = ["libcuda.so", "libnvidia-", "libnvcuvid.so", "libnvoptix.so"];
/// The loader's own place among the objects, after the program.
const LOADER: usize = 1;
const PRELOAD_FILE: &[u8] = b"/etc/ld.so.preload";

impl Loader {
    /// Takes in `object`, which was asked for as `name`. glibc also knows it by its soname.
    fn add(&mut self, name: Vec<u8>, object: Object) {
        self.names.insert(name, self.objects.len());
        if !self.musl
            && let Some(soname) = &object.elf.soname
        {
            self.names.entry(soname.clone()).or_insert(self.objects.len());
        }
        self.objects.push(object);
    }

    /// What it prints when it cannot load `name` for `objects[index]`.
    fn symptom(&self, index: usize, name: &[u8], of_glibc: &str, of_musl: &str) -> String {
        let (name, requester) = (name.as_bstr(), self.objects[index].path.as_bstr());
        if self.musl {
            format!("Error loading shared library {name}: {of_musl} (needed by {requester})")
        } else {
            format!("error while loading shared libraries: {name}: {of_glibc}")
        }
    }
}

impl Container<'_> {
    /// Loads all that the program at `real` needs, with the loader that it calls `loader_name`.
    pub(crate) fn link(
        &mut self,
        real: &[u8],
        elf: &Elf,
        loader_name: &[u8],
        loader_path: &[u8],
        secure: bool,
    ) -> Result<(), Halt> {
        let library_path = match self.process.environment.listed("LD_LIBRARY_PATH") {
            Some(library_path) if !secure => library_path,
            _ => Text::from(""),
        };
        let preload = self.process.environment.listed("LD_PRELOAD").unwrap_or_else(|| "".into());
        let settings = format!("{secure} {}\0{}", library_path.prefix(), preload.prefix());
        self.budget.spend_bytes(settings.len() / 4);
        let uid = self.process.credentials.identity.uid;
        let key = (real.to_vec(), uid, settings);
        if self.linked.contains(&key) {
            return Ok(());
        }
        let own = Object {
            path: loader_path.into(),
            elf: *self.program(loader_path)?.elf.clone().unwrap_or_default(),
            parent: None,
        };
        let mut loader = self.prepare_loader(loader_name, &own)?;
        loader.secure = secure;
        loader.library_path = library_path.prefix().into();
        for name in
            [loader_name, path::split(loader_name).1].into_iter().chain(own.elf.soname.as_deref())
        {
            loader.names.insert(name.into(), LOADER);
        }
        // gcompat's stub starts musl with a library of its own preloaded.
        let is_stub = own.elf.interpreter.is_some() || !own.elf.needed.is_empty();
        loader.objects.push(Object { path: real.into(), elf: elf.clone(), parent: None });
        loader.objects.push(Object { elf: Elf { needed: Vec::new(), ..own.elf }, ..own });

        let depth = self.call_chain.len();
        let mut linked = self.load_all(loader.clone(), &preload, is_stub);
        // The CPU decides between the builds of a library, so the start fails only if both kinds do.
        if matches!(linked, Err(Halt::Fails(_))) && !loader.musl {
            self.call_chain.truncate(depth);
            loader.variants = variants::known_to(&self.text(loader_path)?);
            linked = match self.load_all(loader, &preload, is_stub) {
                Err(Halt::Fails(_)) => linked,
                with_variants => with_variants,
            };
        }
        let is_known = library_path.known().is_some() && (secure || preload.known().is_some());
        match linked {
            // The rest of the library path may name the folder that has it.
            Err(Halt::Fails(_)) if !is_known => {}
            Err(halt) if secure => return Err(halt.in_secure_mode()),
            linked => linked?,
        }
        if is_known {
            self.linked.insert(key);
        }
        Ok(())
    }

    /// Loads what is preloaded and what is needed, and checks that it fits together.
    fn load_all(&mut self, mut loader: Loader, preload: &Text, is_stub: bool) -> Result<(), Halt> {
        if !self.preload(&mut loader, preload)? {
            return Ok(());
        }
        let complete = self.load_closure(&mut loader)?;
        self.check_objects(&loader)?;
        if complete && !is_stub {
            self.check_symbols(&loader)?;
        }
        Ok(())
    }

    /// Loads the libraries of `LD_PRELOAD`, which is `variable`, and of `/etc/ld.so.preload`.
    /// Says whether all are known. One that is not may stand in for any library.
    fn preload(&mut self, loader: &mut Loader, variable: &Text) -> Result<bool, Halt> {
        let split = |list: &[u8]| -> Vec<Vec<u8>> {
            list.fields_with(|c| c.is_whitespace() || c == ':').map(<[u8]>::to_vec).collect()
        };
        let mut names = split(variable.prefix().as_bytes());
        if loader.secure {
            names.retain(|name| !loader.musl && !name.contains(&b'/'));
        }
        if !loader.musl && self.exists(PRELOAD_FILE) {
            let list = self.read_if_present(PRELOAD_FILE)?.unwrap_or_default();
            self.budget.charge(8 * list.len())?;
            names.extend(split(&list));
        }
        let depth = self.call_chain.len();
        for name in names {
            match self.find_library(loader, 0, &name) {
                Ok((path, elf)) => loader.add(name, Object { path, elf, parent: Some(0) }),
                // The loader only warns.
                Err(Halt::Fails(_)) => self.call_chain.truncate(depth),
                Err(Halt::Undecided(End::Volume | End::Undecided)) => return Ok(false),
                Err(halt) => return Err(halt),
            }
        }
        Ok(loader.secure || variable.known().is_some())
    }

    /// Loads libraries breadth first, as both loaders do. Says whether every one could be read.
    fn load_closure(&mut self, loader: &mut Loader) -> Result<bool, Halt> {
        let (mut index, mut complete) = (0, true);
        while let Some(object) = loader.objects.get(index) {
            for name in object.elf.needed.clone() {
                if loader.has(&name) {
                    continue;
                }
                let depth = self.call_chain.len();
                let is_driver = NVIDIA_LIBRARIES.iter().any(|start| name.starts_with_str(start));
                let (path, elf) = match self.find_library(loader, index, &name) {
                    Ok(found) => found,
                    Err(Halt::Undecided(End::Volume | End::Undecided)) => {
                        complete = false;
                        continue;
                    }
                    Err(Halt::Fails(_)) if is_driver => {
                        self.call_chain.truncate(depth);
                        complete = false;
                        continue;
                    }
                    Err(halt) => return Err(halt),
                };
                loader.add(name, Object { path, elf, parent: Some(index) });
            }
            index += 1;
        }
        Ok(complete)
    }

    fn prepare_loader(&mut self, name: &[u8], own: &Object) -> Result<Loader, Halt> {
        if let Some(cpu) = loader::musl_cpu(name, own) {
            let prefix = path::split(path::split(name).0).0;
            let path_file =
                self.read_if_present(&[prefix, b"/etc/ld-musl-", cpu, b".path"].concat())?;
            self.budget.charge(path_file.as_ref().map_or(0, |text| 8 * text.len()))?;
            return Ok(Loader::musl(path_file.as_deref()));
        }
        let cache = self.read_if_present(b"/etc/ld.so.cache")?;
        if !self.loader_folders.contains_key(&own.path) {
            let bytes = self.text(&own.path)?;

            self.loader_folders.insert(own.path.clone(), ldcache::built_in_folders(&bytes));
        }
        Ok(Loader::glibc(own, self.loader_folders[&own.path].clone(), cache.unwrap_or_default()))
    }

    pub(crate) fn read_if_present(&mut self, path: &[u8]) -> Result<Option<Arc<[u8]>>, Halt> {
        match self.open(path, READ)? {
            Ok((real, _)) => Ok(Some(self.text(&real)?)),
            Err(_) => Ok(None),
        }
    }

    fn find_library(
        &mut self,
        loader: &Loader,
        index: usize,
        name: &[u8],
    ) -> Result<(Vec<u8>, Elf), Halt> {
        self.budget.charge(loader.cost_of_search(index, name))?;
        let requester = &loader.objects[index];
        let subject = format!("the library {}", name.as_bstr());
        let (mut refused, mut absent, mut near_miss, mut undecided) =
            (None, Vec::new(), None, None);
        for candidate in self.with_variants(loader, loader.candidates(index, name))? {
            let real = match self.open(&candidate, READ)? {
                Ok((real, _)) => real,
                Err(Refusal::Undecided(end)) => {
                    undecided = Some(end);
                    continue;
                }
                Err(Refusal::Unresolved(Stop::Absent(at))) => {
                    absent.push((candidate, at));
                    continue;
                }
                // It opens, and then cannot be read.
                Err(refusal @ Refusal::NotAFile(..)) => {
                    refused = Some((candidate, refusal));
                    break;
                }
                Err(refusal) => {
                    if refused.is_none() && self.exists(&candidate) {
                        refused = Some((candidate, refusal));
                    }
                    continue;
                }
            };
            let file = self.program(&real)?;
            let (fault, of_glibc) = match &file.elf {
                Some(elf) if elf.target != requester.elf.target && !loader.musl => {
                    let architecture = machine::architecture(elf.target);
                    near_miss = Some(Hint::ForeignLibrary { path: real, architecture });
                    continue;
                }
                Some(elf) if elf.target != requester.elf.target => (LibraryFault::OtherCpu, ""),
                Some(elf) if elf.loadable && !elf.cut => return Ok((candidate, Elf::clone(elf))),
                Some(_) => (LibraryFault::CutOff, "cannot map the file, or SIGBUS"),
                None if file.head.is_empty() => (LibraryFault::Empty, "file too short"),
                None => (LibraryFault::NotElf, "invalid ELF header"),
            };
            self.retrace(loader, index, Some(name));
            let symptom = loader.symptom(index, name, of_glibc, "Exec format error");
            let problem = Fault::BadLibrary(name.into(), fault).at(&real).printing(symptom);
            return Err(self.fail(Reason::Format.of(&real), problem));
        }
        if let Some(end) = undecided {
            return Err(Halt::Undecided(end));
        }

        self.retrace(loader, index, Some(name));
        let unopened = |errno: &str| {
            loader.symptom(index, name, &format!("cannot open shared object file: {errno}"), errno)
        };
        if let Some((candidate, refusal)) = refused {
            let symptom = unopened("Permission denied");
            return Err(self.refuse(&subject, &candidate, &refusal, Need::Library, symptom));
        }
        let problem = Fault::NoLibrary(name.into()).printing(unopened("No such file or directory"));
        let deleted = || {
            absent.iter().find_map(|(candidate, at)| self.near_miss(&path::rooted(candidate), at))
        };
        let outside = || self.find_anywhere(name).map(Hint::OutsideLibraryPath);
        let halt = self.fail(Reason::NotFound.of(name), problem);
        Err(halt.or_hint(|| near_miss.or_else(deleted).or_else(outside)))
    }

    /// Checks each loaded object against the machine and, with glibc, against its libraries' versions.
    fn check_objects(&mut self, loader: &Loader) -> Result<(), Halt> {
        let depth = self.call_chain.len();
        for (index, object) in loader.objects.iter().enumerate() {
            if self.budget.is_spent() {
                return Err(Halt::Undecided(End::Limit));
            }
            let real = path::rooted(&object.path);
            self.retrace(loader, index, None);
            // musl reads neither versions nor CPU marks, and maps most libraries whatever their alignment.
            if !loader.musl {
                self.check_page_size(&real, &object.elf)?;
                // The loader passes over these on a CPU that is too old, and takes the plain library.
                if !real.contains_str("/glibc-hwcaps/") {
                    self.check_cpu_level(&real, &object.elf)?;
                }
                self.check_versions(loader, object)?;
            }
            self.call_chain.truncate(depth);
        }
        Ok(())
    }

    /// Adds the libraries that led to `objects[index]` to the call chain, and then one that it `needs`.
    pub(crate) fn retrace(&mut self, loader: &Loader, index: usize, needs: Option<&[u8]>) {
        let libraries: Vec<_> =
            loader.ancestry(index).filter(|object| object.parent.is_some()).collect();
        self.budget.spend_bytes(libraries.iter().map(|object| 16 + object.path.len() / 4).sum());
        for name in libraries.iter().rev().map(|object| path::split(&object.path).1).chain(needs) {
            self.step(Step::Library(name.into()));
        }
    }
}
