//! Entry points to the parsers that have no public one, for the fuzz targets and property tests.

use imgverify_engine::{
    Options, Platform, Run,
    layer::{Pass, Reread, program::Program},
    oci::image::Config,
    report::End,
    rootfs::{Rules, Tree, tree::TreeView},
};

use crate::{Machine, Overrides, Volume, VolumeFile, Workload, loader::ldcache};

/// Reads a file as a program, as `ld.so.cache` and as a loader. Returns how many libraries it names.
pub fn program(bytes: &[u8]) -> usize {
    let needed = Program::read(&bytes, bytes.len() as u64)
        .ok()
        .and_then(|program| program.elf)
        .map_or(0, |elf| elf.needed.len());
    needed + ldcache::lookup(bytes, b"libc.so.6").count() + ldcache::built_in_folders(bytes).len()
}

/// Reads a layer, applies it on top of itself by all rules, and checks the start of `app` as the
/// user `app`. Returns how many of those starts succeed.
pub fn layer(bytes: &[u8]) -> usize {
    let run = Run::new(&Options::default().jobs(1));
    let Ok(Ok(scan)) = Pass::new(&run, bytes.len() as u64).scan(&mut &*bytes, None) else {
        return 0;
    };
    let Ok(listing) = scan.listing else { return 0 };
    let process = imgverify_engine::oci::image::json::decode(
        br#"{"User": "app", "Cmd": ["app"], "WorkingDir": "/srv"}"#,
    )
    .unwrap_or_default();
    let (config, machine) =
        (Config { platform: Platform::host(), process }, Machine::new(Platform::host()));
    let starts = |rules: &Rules| {
        let lower = Tree::apply(None, listing.clone(), *rules).ok().map(Into::into);
        let tree = Tree::apply(lower, listing.clone(), *rules);
        tree.is_ok_and(|tree| {
            crate::check_image(&config, |workload| {
                crate::check(
                    &TreeView { tree: &tree, reread: &Reread::default() },
                    workload,
                    &machine,
                )
            })
            .problem
            .is_none()
        })
    };
    [Rules::Direct, Rules::Mounted, Rules::Rootless].into_iter().filter(starts).count()
}

/// A 64-bit program for x86-64 with one empty segment.
pub(crate) fn static_program() -> Vec<u8> {
    let mut program = b"\x7fELF\x02\x01\x01".to_vec();
    program.resize(120, 0);
    for (offset, value) in
        [(16, 2), (18, 62), (20, 1), (32, 64), (52, 64), (54, 56), (56, 1), (64, 1)]
    {
        program[offset] = value;
    }
    program
}

/// Follows `text` as a script of bash and of dash, in an image that has nothing but those two.
/// Returns how far each check got.
pub fn script(text: &[u8]) -> Vec<End> {
    let shell = static_program();
    let file = |bytes: &[u8]| VolumeFile {
        mode: 0o755,
        gid: 0,
        contents: Some(bytes.into()),
        is_secret: false,
    };
    let files = [("bin/bash", file(&shell)), ("bin/dash", file(&shell)), ("script", file(text))];
    let root = Volume::of_files(files.map(|(path, file)| (path.to_owned(), file)), &[]);
    let machine = Machine::new(Platform::new("linux", "amd64", ""));
    let follow = |shell: &str| {
        let command = vec![shell.into(), "/script".into(), "-a".into()];
        let workload =
            Workload::new(&Default::default(), &Overrides { command, ..Overrides::default() });
        Some(crate::check(root.view(), &workload, &machine).reach?.end)
    };
    ["bash", "dash"].into_iter().filter_map(follow).collect()
}

/// Reads text as an image name, a platform and a line of a checksum file.
///
/// # Panics
/// If a name that was normalised once changes when it is normalised again.
pub fn text(text: &str) {
    let normal = imgverify_engine::oci::name::normalise(text);
    assert_eq!(imgverify_engine::oci::name::normalise(&normal), normal);
    let _ = imgverify_engine::oci::list::checksum_line(text);
    let _ = text.parse().map(|platform| Platform::host().rank(&platform));
}
