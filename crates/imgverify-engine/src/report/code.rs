//! The finding codes, with the one description of each that rustdoc, `explain` and the manual share.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Severity, origin::Origin};
use crate::{Error, run::error};

macro_rules! codes {
    ($($variant:ident $name:literal $area:ident $severity:ident [$($origin:ident)?] $meaning:literal $causes:literal $cure:literal;)*) => {
        /// What a finding is about. A code keeps its name and meaning in every release.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[non_exhaustive]
        pub enum Code {
            $(#[doc = $meaning] #[serde(rename = $name)] $variant,)*
            /// A code of a later release, in a report that was loaded. No run gives it, and it is not in [`ALL`](Self::ALL).
            #[serde(rename = "unknown", other)]
            #[cfg_attr(feature = "schema", schemars(skip))]
            Unknown,
        }

        impl Code {
            /// Every code, grouped by area.
            pub const ALL: &'static [Code] = &[$(Self::$variant),*];

            /// The name in reports, such as `file-modified`.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Unknown => "unknown",
                }
            }

            /// Who is usually at fault on a node. A report that gives no origins is read by this.
            pub fn usual_origin(self) -> Option<Origin> {
                let origins: &[Origin] = match self {
                    $(Self::$variant => &[$(Origin::$origin)?],)*
                    Self::Unknown => &[],
                };
                origins.first().copied()
            }

            pub(crate) const fn area(self) -> Area {
                match self {
                    $(Self::$variant => Area::$area,)*
                    Self::Unknown => Area::Coverage,
                }
            }

            /// What the code means, what causes it and what cures it.
            pub const fn explain(self) -> Explanation {
                match self {
                    $(Self::$variant => Explanation {
                        area: Area::$area.as_str(),
                        severity: Severity::$severity,
                        meaning: $meaning,
                        causes: $causes,
                        cure: $cure,
                    },)*
                    Self::Unknown => Explanation {
                        area: Area::Coverage.as_str(),
                        severity: Severity::Warning,
                        meaning: "The report comes from a later release, which has a code that this one lacks.",
                        causes: "Nodes that were upgraded before the program that reads their reports.",
                        cure: "Read the finding's message, or upgrade.",
                    },
                }
            }
        }
    };
}

/// The group that a code belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Archive,
    Names,
    Content,
    Snapshot,
    Start,
    Container,
    Host,
    Coverage,
}

impl Area {
    const fn as_str(self) -> &'static str {
        match self {
            Self::Archive => "archive",
            Self::Names => "names",
            Self::Content => "content",
            Self::Snapshot => "snapshot",
            Self::Start => "start",
            Self::Container => "container",
            Self::Host => "host",
            Self::Coverage => "coverage",
        }
    }
}

/// The description of a [`Code`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The group, such as `archive`, `snapshot` or `start`.
    pub area: &'static str,
    /// The usual severity. A finding can have a lower one.
    pub severity: Severity,
    /// What was found.
    pub meaning: &'static str,
    /// How it comes about.
    pub causes: &'static str,
    /// What to do.
    pub cure: &'static str,
}

codes! {
    ArchiveTruncated "archive-truncated" Archive Error [Image]
        "The archive ends before its contents do."
        "A download or copy that was cut short, a full disk, or a FAT32 stick, which holds no file of 4 GiB or more. On a busy machine, containerd 2.1's `ctr images export` can leave a short file and still exit 0."
        "Copy the file again, and compare its size with the source's. If ctr wrote it, export it again with `--local`.";
    ArchiveCorrupt "archive-corrupt" Archive Error [Image]
        "The archive's compression or its outer tar cannot be decoded."
        "A bad disk or stick, a transfer in text mode, or a resumed download that joined two different files."
        "Copy the file again, and verify it with `--checksums`.";
    ArchiveNotImage "archive-not-image" Archive Error [Image]
        "The file is not an image archive. The finding says what it is instead."
        "An error page saved by curl, an empty file, a tar with an extra top folder, or `docker export` in place of `docker save`."
        "Download or save the archive again, as the finding describes.";
    ArchiveImportRefused "archive-import-refused" Archive Error [Image]
        "The importer would reject or skip this file. Its contents are verified even so."
        "A suffix that k3s does not know or that disagrees with the compression, a zstd window over 32 MiB, or an `index.json` that overrides a usable `manifest.json`. For rke2, a runtime image that no `manifest.json` lists. For k0s, any compression or subfolder. For ctr, an index that lacks a compatible platform, or artifacts."
        "Run the command in the finding. If the file is not meant for k3s, choose other rules with `--importer`.";
    ChecksumMismatch "checksum-mismatch" Archive Error [Image]
        "The file's SHA-256 is not the one in the checksum list, or a Zarf package does not match its own list."
        "A damaged copy, or a list from another release or architecture."
        "Fetch the archive and the list again, from the same release.";
    ImageMissing "image-missing" Names Error [Node]
        "An image that `--expect` or a Kubernetes manifest names is absent."
        "A bundle from another release, a changed tag, or an image saved under another registry's name."
        "Add the image, or correct the name. The finding gives the nearest name that is present.";
    ImageNameConflict "image-name-conflict" Names Error [Image]
        "One name is given to different images. The last one imported wins, without a message."
        "An old bundle left beside a new one, or a moving tag such as `latest`."
        "Remove the older archive, or give the images different tags.";
    ImageNameUnreachable "image-name-unreachable" Names Warning [Image]
        "The image has no name, or one that CRI can never look up."
        "`docker save` of an image id, or an OCI archive whose name is a bare tag or lacks its registry. containerd stores such names as they are, while CRI asks for the full form."
        "Save the image under its full name, such as `docker.io/library/nginx:1.27`.";
    PullForced "pull-forced" Names Warning [Workload]
        "kubelet would contact the registry even though the image is present."
        "`Always` as a container's `imagePullPolicy` or an image volume's `pullPolicy`. It is the default for no tag, and for the tag `latest` even beside a digest."
        "Set the policy to `IfNotPresent`.";
    ImageReferenced "image-referenced" Names Warning [Image]
        "An image that is named outside a pod template is absent."
        "An operator or a controller starts pods from an image that its custom resource, an argument, a variable or a ConfigMap names."
        "Add the image. If that part is never used, accept it with `--allow image-referenced=IMAGE`.";
    BlobMissing "blob-missing" Content Error [Node]
        "A manifest, config or layer that the image needs is absent."
        "An export that lacked the content, a file deleted from the content store, or a discarded layer that the snapshotter in use has no snapshot of."
        "For an archive, pull the image again and export it again. On a node, import or pull the image again, or run `imgverify repair` with `--fetch` or `--against ARCHIVE`. In a registry, push the image again.";
    BlobCorrupt "blob-corrupt" Content Error [Node]
        "A blob's size or digest is not the one that names it, or an unfinished download of it has wrong bytes."
        "A bad disk, a power loss, or an edited file. containerd hashes a blob only when it writes it."
        "For an archive, copy or save it again. In a registry, delete the blob from its storage and push the image again. On a node, run `imgverify repair` with `--fetch` or `--against ARCHIVE`. An import alone keeps the bad blob.";
    ManifestInvalid "manifest-invalid" Content Error [Image]
        "An index, a manifest or `manifest.json` cannot be used. It is a warning if a descriptor only misstates the size of an intact blob."
        "Malformed JSON, a Docker schema 1 manifest, or a manifest that is labelled as an index."
        "Build or save the image again with a current tool.";
    ConfigInvalid "config-invalid" Content Error [Image]
        "The image config cannot be used."
        "Malformed JSON, or a number of diff IDs that is not the number of layers."
        "Build the image again.";
    LayerInvalid "layer-invalid" Content Error [Image]
        "containerd could not unpack a layer."
        "A broken compression or tar stream, a hard link with no target, or an entry below something that is not a directory."
        "Build or save the image again.";
    DiffIdMismatch "diff-id-mismatch" Content Error [Image]
        "A layer's uncompressed digest is not the diff ID in the image config."
        "Changed bytes in a docker-save archive, layers in the wrong order, or a tool that rewrote a layer and not the config."
        "Copy or save the archive again. If that does not help, build the image again.";
    PlatformMissing "platform-missing" Content Error [Image]
        "The image has no content for the wanted platform. The platforms that it does have are verified. It is a warning if only the label in its config is wrong, so that containerd runs it."
        "A bundle for another architecture, or an image saved on a machine of another one."
        "Get the right bundle, or pull with `--platform` before saving. To check a bundle for another machine, give `--platform`.";
    SnapshotMissing "snapshot-missing" Snapshot Error [Node]
        "A snapshot that containerd relies on has lost its directory, its record in the snapshotter or its place in the chain."
        "A clean-up script, a partial restore, or a power loss between the writes to two databases."
        "`imgverify repair` rebuilds a directory. For a lost record it lists steps that delete nothing. Until then, import, pull and remove nothing.";
    FileMissing "file-missing" Snapshot Error [Node]
        "A file of the image is absent from this node's snapshot, or hidden in it."
        "Antivirus, a clean-up script, a bad disk or a power loss."
        "Run `imgverify repair`. A new pull or import changes nothing, because containerd keeps the snapshot that it has.";
    FileAdded "file-added" Snapshot Error [Node]
        "The snapshot shows a file that the image does not have."
        "A write into containerd's folders, an intrusion, or a lost whiteout that lets a deleted file show again."
        "Run `imgverify repair`, which keeps the file in quarantine.";
    FileModified "file-modified" Snapshot Error [Node]
        "A file's bytes, size, type or link target differ from the layer's."
        "A power loss soon after an unpack leaves empty files, because containerd does not sync them. Also a bad disk, or an edit."
        "Run `imgverify repair`. A new pull or import changes nothing, because containerd keeps the snapshot that it has. To prevent empty files, set CRI's `image_pull_with_sync_fs = true` for pulls, and import with containerd 2's `ctr images import --local --sync-fs`; without `--local` that flag does nothing. `imgverify-boot.service` mends them at the next boot.";
    FileMetadata "file-metadata" Snapshot Error [Node]
        "A file's mode, owner or xattrs differ from the layer's. Times are never compared."
        "A recursive chmod or chown, or a store that was copied without its modes and xattrs."
        "Run `imgverify repair`. Move a store with `cp -a` or `rsync -aHAX --numeric-ids`.";
    ReadError "read-error" Snapshot Error [Node]
        "The system gave an I/O error for a blob, a file or a snapshot."
        "A failing disk or SD card, or a damaged filesystem."
        "Read the kernel log and check the filesystem. Then run `imgverify repair`.";
    MetadataCorrupt "metadata-corrupt" Snapshot Error [Node]
        "One of containerd's databases is lost, damaged, or older than the other or than the disk; or it has a record, or containerd a uuid file, that stops CRI. The files are checked all the same."
        "A power loss on a disk that ignores flushes, a bad disk, a restored backup, or a copy taken while containerd was writing."
        "Do not delete a database, and import, pull or remove nothing: containerd would then delete the images too. Stop containerd, and run `imgverify repair --apply`. It rebuilds the databases with no pull.";
    SnapshotShrunk "snapshot-shrunk" Snapshot Warning [Node]
        "A snapshot that was not compared with its layer has fewer bytes or inodes than containerd recorded. It is an error, unless a program that links equal files can be the cause."
        "Emptied or deleted files, as after a power cut. A move to another filesystem, or compression, does not cause it."
        "Compare it in full: run without `--quick`, and with `--fetch` or `--against ARCHIVE` if the layer was discarded. `imgverify repair` mends it with the same options.";
    Leftover "leftover" Snapshot Note [Node]
        "A directory, blob or record that nothing refers to takes up space."
        "An interrupted pull, removal or repair, or garbage collection that has not run yet."
        "`imgverify repair --reclaim` frees it. containerd's next garbage collection may remove it too: if you need it, keep it first, with the finding's command.";
    EntrypointNotFound "entrypoint-not-found" Start Error [Image]
        "The command is not in the image, or not in its PATH."
        "A wrong name, a file outside PATH, a dangling link, or a file that a later layer deleted."
        "Correct the command or PATH, or build the image with the file in place.";
    EntrypointDenied "entrypoint-denied" Start Error [Image]
        "The container's user may not reach, read or execute the command or its interpreter, or its script cannot write where it must."
        "A missing x bit, a private directory on the way, a script that cannot be read, or a file capability outside the bounding set. It is a warning if it happens only with all capabilities dropped."
        "Correct the mode or owner in the image, run as another user, or keep the capability.";
    EntrypointFormat "entrypoint-format" Start Error [Image]
        "The kernel cannot execute the command, or the shell refuses its script."
        "An empty or cut-off file, a script with no `#!` line or with a byte-order mark, a program for another CPU, a variable that is too long, or syntax that the image's shell lacks."
        "Build the image again for this platform, or correct the script.";
    InterpreterMissing "interpreter-missing" Start Error [Image]
        "The command exists, but its `#!` interpreter, its `env` target or its ELF loader does not."
        "A bash script in an image with no bash, CRLF line ends, or a glibc program in a musl or scratch image."
        "Add the interpreter, save the script with LF line ends, or link the program statically.";
    LibraryMissing "library-missing" Start Error [Image]
        "The loader would not find a shared library, or could not use it."
        "A program copied without its libraries, a folder that is not on the search path, or an `ld.so.cache` that was not rebuilt."
        "Add the library, run `ldconfig` in the build, or set `LD_LIBRARY_PATH`.";
    UserUnknown "user-unknown" Start Error [Image]
        "The user or group name is not in the image's `/etc/passwd` or `/etc/group`."
        "`USER name` in a scratch image, or in one that never created that user."
        "Use numeric ids, or add the entry.";
    WorkdirInvalid "workdir-invalid" Start Error [Image]
        "The working directory is relative, or cannot be made a directory."
        "A file or a dangling link at that path, or a script's `cd` to a folder that does not exist."
        "Give an absolute path that is a directory or does not exist.";
    RunAsRoot "run-as-root" Start Error [Workload]
        "kubelet would refuse the container because of `runAsNonRoot`."
        "The image runs as root, or names its user, which kubelet cannot check."
        "Set a numeric `runAsUser` other than 0, or a numeric `USER` in the image.";
    MountInvalid "mount-invalid" Start Error [Workload]
        "A volume cannot be mounted where the pod asks."
        "A folder mounted on a file or a file on a folder, or a mount point that must be made below a read-only mount."
        "Mount one key with `subPath`, or choose another `mountPath`.";
    CpuUnsupported "cpu-unsupported" Start Error [Image]
        "The program or its loader is marked for a CPU level that the machine lacks."
        "An image built for x86-64-v2 or later, on an old CPU or in a virtual machine with a generic CPU model."
        "Use an image for a lower level, or give the virtual machine the host's CPU model.";
    StartFailed "start-failed" Start Error []
        "The runtime recorded a start error that no check explains."
        "A hook, a device, a sysctl, a seccomp or AppArmor profile, or a limit that the runtime could not apply. It is a note if its cause has since been mended."
        "Read the recorded error in the finding.";
    CommandUnset "command-unset" Start Note [Image]
        "The image has no command of its own, so its start was not checked. It is an error for a workload that gives none either."
        "A base image, or one that only holds data."
        "Give a command in each pod that uses it.";
    ContainerImageStale "container-image-stale" Container Warning [Workload]
        "A container was made from another image than its tag now names, or than `--expect` lists."
        "An upgrade that replaced the image and left the pod, or a tag that moved."
        "Delete the pod, or the Job that owns it, so that it is created again. That deletes its emptyDir volumes and what it wrote outside volumes.";
    ContainerClockSkew "container-clock-skew" Container Warning [Node]
        "A container was created in the future, or a later attempt looks older than an earlier one."
        "The node booted with a wrong clock, which then stepped back. kubelet then loops on `failed to reserve container name`."
        "Remove the pod's exited containers with `crictl rm`, and start kubelet only after the clock is set.";
    RootfsLocked "rootfs-locked" Host Error [Node]
        "Containers get a root directory that users other than root cannot enter. It is a warning while no image or container other than the sandbox is locked out."
        "A umask such as 027 on containerd or its proxy snapshotter, or a default ACL on the snapshots folder. The images are intact."
        "Set `UMask=0022` in the unit and restart it, or remove the ACL with `setfacl -k`. No new import is needed.";
    IdmapTooSmall "idmap-too-small" Host Error [Node]
        "The image uses an owner or user beyond the subordinate ids of the rootless user."
        "Files owned by a very large id, often a build machine's directory account."
        "Raise the count in `/etc/subuid` and `/etc/subgid` and restart the daemon, or chown the files in the image.";
    SandboxImageMissing "sandbox-image-missing" Host Warning [Node]
        "CRI's sandbox (pause) image is absent, so no pod can start without a registry."
        "kubelet's image garbage collection, or a bundle that holds another pause image than the configured one."
        "Import it, and label it `io.cri-containerd.pinned=pinned`.";
    SelinuxLabel "selinux-label" Host Warning [Node]
        "SELinux is enforcing, and snapshot files do not have a container file type."
        "The k3s-selinux, rke2-selinux or container-selinux policy is not installed, or the data folder is not in its usual place."
        "Install the policy, and run `restorecon -R` on the store. For another folder, first add it with `semanage fcontext -a -e`.";
    CgroupControllers "cgroup-controllers" Host Warning [Node]
        "A cgroup v2 controller that kubelet needs is not available to it."
        "Controllers that systemd does not delegate, or a kernel booted without the memory controller."
        "Set `Delegate=cpu cpuset io memory pids` on the unit, or add `cgroup_enable=memory` to the kernel command line.";
    BackingFilesystem "backing-filesystem" Host Warning [Node]
        "The store is on a filesystem that cannot hold an overlay's upper directory."
        "NFS, CIFS, FAT, another overlay, or xfs made with `ftype=0`."
        "Move the store to ext4, xfs or btrfs, or use the native snapshotter.";
    DiskLow "disk-low" Host Warning [Node]
        "The store's filesystem is at least 85% full, in bytes or inodes. From there kubelet deletes unused images, which an air-gapped node cannot pull again. It is an error if no byte or no inode is free, or if an import does not fit."
        "Logs, volumes or old images on the same filesystem, or what a killed pull or import has left."
        "Run `imgverify repair --reclaim`, or grow the disk. Pin the images that must stay.";
    LayerDiscarded "layer-discarded" Coverage Warning []
        "The node keeps no blob of a layer, so its snapshot could not be compared. The verdict is incomplete."
        "`discard_unpacked_layers`, the default on EKS, Talos and kind, or a pull that skipped a layer which was already unpacked."
        "Supply the layers with `--fetch` or `--against ARCHIVE`, or accept it with `--allow layer-discarded`.";
    Unverified "unverified" Coverage Warning []
        "Something could not be checked, for the reason in the finding. The verdict is incomplete."
        "Too few rights, a snapshotter whose data cannot be read, an unrendered template or chart among the manifests, or nothing to check at all."
        "Supply what the finding asks for, or accept it with `--allow unverified`.";
}

impl Code {
    /// Whether the code says that something was not checked.
    pub fn is_gap(self) -> bool {
        matches!(self, Self::LayerDiscarded | Self::Unverified)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Code {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_lowercase().replace('_', "-");
        let code = Self::ALL.iter().copied().find(|code| code.as_str() == name);
        code.ok_or_else(|| error::input(text, "not a finding code; `imgverify explain` lists them"))
    }
}
