//! What one pass over an archive found, as a store of blobs.

use std::{
    borrow::Cow,
    collections::HashMap,
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use imgverify_bundle::Scans;
use imgverify_engine::{
    Digest, Limit, Result, Run,
    fs::path,
    layer::{Compression, Listing, Pass, Scan, Wanted},
    oci::image::{Blob, Problem, Store, json},
    run::{error, limit},
};

use crate::{
    envelope::{Damage, Envelope},
    input::{Body, Input, Member, Place, Reading},
};

/// The members that are kept although they are not JSON. They describe a Zarf package.
const TEXTS: [&[u8]; 2] = [b"zarf.yaml", b"checksums.txt"];

/// A regular file in an archive. The index may come last, so every file is summarised as if it
/// were a layer, and kept if it looks like JSON.
pub struct File {
    pub scan: Scan,
    pub document: Option<Arc<[u8]>>,
}

pub struct Contents {
    pub envelope: Envelope,
    pub members: Vec<Member<File>>,
    /// Positions by cleaned name. A repeated name replaces the earlier one.
    by_name: HashMap<Vec<u8>, usize>,
    /// Positions of files by the digest of their bytes, which is how containerd stores them.
    by_digest: HashMap<Digest, usize>,
    /// Positions of members whose name is a digest that their bytes do not have.
    misnamed: HashMap<Digest, usize>,
    /// The manifests that containerd would make for a docker-save archive.
    pub made: HashMap<Digest, Arc<[u8]>>,
    /// The paths that `manifest.json` names in vain, by the digest that stands in for each.
    pub absent: HashMap<Digest, String>,
    /// What it costs to parse the documents that were handed out.
    json_cost: AtomicU64,
}

impl Contents {
    pub fn read(input: &Input, run: &Run, checksum: bool) -> Result<Self> {
        let name = input.name();
        input.sync()?;
        let reader = DocumentReader::new(&name);
        let visit = |place: Place<'_>, pass: Pass<'_>, body: &mut dyn Read| {
            let Start { bytes, is_document } =
                match reader.read_start(place.name, body, pass.size)? {
                    Ok(start) => start,
                    Err(error) => return Ok(Err(error)),
                };
            let scan = pass.scan(&mut bytes.chain(body), None)?;
            Ok(scan.map(|scan| File { scan, document: is_document.then(|| bytes.into()) }))
        };
        let (envelope, members) = input.read(&Reading { checksum, ..Reading::new(run, &visit) })?;
        Ok(Self::new(envelope, members))
    }

    fn new(envelope: Envelope, members: Vec<Member<File>>) -> Self {
        let mut by_name = HashMap::new();
        let mut by_digest = HashMap::new();
        let mut misnamed = HashMap::new();
        for (position, member) in members.iter().enumerate() {
            let name = path::clean(&member.name);
            let digest = member.file().map(|file| file.scan.digest);
            if let Some(digest) = digest {
                by_digest.insert(digest, position);
            }
            // docker save names its folders after ids that are not digests of anything.
            if let Some(named) = digest_in_name(&name)
                && Some(named) != digest
                && !matches!(member.body, Body::Other)
            {
                misnamed.insert(named, position);
            }
            by_name.insert(name, position);
        }
        misnamed.retain(|named, _| !by_digest.contains_key(named));
        Self {
            envelope,
            members,
            by_name,
            by_digest,
            misnamed,
            made: HashMap::new(),
            absent: HashMap::new(),
            json_cost: AtomicU64::new(0),
        }
    }

    /// What it cost to parse the documents that were handed out since the last call.
    pub fn take_json_cost(&self) -> u64 {
        self.json_cost.swap(0, Ordering::Relaxed)
    }

    /// Whether the uncompressed stream starts like a tar.
    pub fn is_tar(&self) -> bool {
        !self.members.is_empty() || crate::input::is_tar_header(&self.envelope.head)
    }

    /// Whether it ends early or breaks. A file that never was an archive is not called damaged.
    pub fn is_damaged(&self) -> bool {
        let Envelope { compression, damage, end_marker, .. } = &self.envelope;
        match damage {
            Some(Damage::Undecodable { .. } | Damage::Cut { .. })
                if *compression != Compression::None =>
            {
                true
            }
            Some(_) => self.is_tar(),
            None => !end_marker && self.is_tar(),
        }
    }

    pub fn member(&self, name: &[u8]) -> Option<&Member<File>> {
        self.by_name.get(name).map(|position| &self.members[*position])
    }

    pub fn file(&self, name: &str) -> Option<&File> {
        self.by_name.get(name.as_bytes()).and_then(|position| self.file_at(*position))
    }

    pub fn file_at(&self, position: usize) -> Option<&File> {
        self.members.get(position)?.file()
    }

    /// The file that is `blob`, and the problem if there is none or its size is not the stated one.
    pub fn blob(&self, blob: &Blob) -> (Option<&File>, Option<Problem>) {
        match self.by_digest.get(&blob.digest).and_then(|position| self.file_at(*position)) {
            Some(file) => (Some(file), blob.misstated_size(file.scan.size)),
            None => (None, Some(self.why_absent(blob))),
        }
    }

    fn why_absent(&self, blob: &Blob) -> Problem {
        let file = self.misnamed.get(&blob.digest).and_then(|position| self.file_at(*position));
        let changed = file.and_then(|file| blob.mismatch(file.scan.size, Some(file.scan.digest)));
        changed.unwrap_or(Problem::Missing(*blob))
    }

    /// Whether a member is named for `digest`, and is a link or has other bytes.
    pub fn has_misnamed(&self, digest: Digest) -> bool {
        self.misnamed.contains_key(&digest)
    }

    /// Each digest that names a file with other bytes, and that file.
    pub fn changed_files(&self) -> impl Iterator<Item = (Digest, &File)> {
        self.misnamed
            .iter()
            .filter_map(|(named, position)| Some((*named, self.file_at(*position)?)))
    }

    /// Makes another pass over the layers that the start check needs more of.
    pub fn read_again(
        &self,
        input: &Input,
        run: &Run,
        wanted: &Wanted,
    ) -> Result<Vec<Arc<Listing>>> {
        let requests = |position| wanted.of(self.file_at(position)?.scan.diff_id?);
        let any_wanted = (0..self.members.len()).any(|position| requests(position).is_some());
        if input.is_stream() || !any_wanted {
            return Ok(Vec::new());
        }
        let visit = |place: Place<'_>, pass: Pass<'_>, body: &mut dyn Read| {
            let pass = Pass { requests: requests(place.position), ..pass };
            if pass.requests.is_none() {
                return Ok(Ok(None));
            }
            Ok(pass.scan(body, None)?.map(|scan| scan.listing.ok()))
        };
        let (_, members) = input.read(&Reading::new(run, &visit))?;
        Ok(members.into_iter().filter_map(Member::into_file).flatten().collect())
    }
}

impl Scans for Contents {
    fn scan(&self, blob: &Blob) -> (Option<&Scan>, Option<Problem>) {
        let (file, problem) = self.blob(blob);
        (file.map(|file| &file.scan), problem)
    }
}

impl Store for Contents {
    fn claims(&self, digest: Digest) -> bool {
        self.by_digest.contains_key(&digest)
            || self.misnamed.contains_key(&digest)
            || self.made.contains_key(&digest)
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Problem>) {
        let (bytes, problem) = match self.made.get(&blob.digest) {
            Some(made) => (Some(&made[..]), None),
            None => {
                let (file, problem) = self.blob(blob);
                (file.map(File::json), problem)
            }
        };
        self.json_cost.fetch_add(bytes.map_or(0, json::cost), Ordering::Relaxed);
        (bytes.map(Cow::from), problem)
    }
}

impl File {
    /// Its bytes if it looks like JSON, and otherwise a stand-in that does not parse either.
    pub fn json(&self) -> &[u8] {
        self.document.as_deref().unwrap_or(b"?")
    }
}

/// The first bytes of a member, or all of them if it may be an index, a manifest or a config.
pub struct Start {
    pub bytes: Vec<u8>,
    pub is_document: bool,
}

/// Tells documents from other members, and bounds their total size in one archive.
pub struct DocumentReader<'a> {
    archive: &'a str,
    total: AtomicU64,
}

impl<'a> DocumentReader<'a> {
    pub fn new(archive: &'a str) -> Self {
        Self { archive, total: AtomicU64::new(0) }
    }

    /// The inner error is the input's.
    pub fn read_start(
        &self,
        name: &[u8],
        body: &mut dyn Read,
        size: u64,
    ) -> Result<io::Result<Start>> {
        let mut bytes = Vec::new();
        if let Err(error) = body.take(64).read_to_end(&mut bytes) {
            return Ok(Err(error));
        }
        let start = bytes.trim_ascii_start();
        let is_json =
            matches!(start.first(), None | Some(b'{' | b'[')) || start.starts_with(b"null");
        let is_wanted =
            (is_json && !is_attestation(start)) || TEXTS.contains(&&path::clean(name)[..]);
        if !is_wanted || size > Limit::DocumentSize.value() {
            return Ok(Ok(Start { bytes, is_document: false }));
        }
        let total = self.total.fetch_add(size, Ordering::Relaxed) + size;
        limit::check(Limit::DocumentsTotal, total)
            .map_err(|limit| error::past_limit(limit, self.archive))?;
        Ok(body.read_to_end(&mut bytes).map(|_| Start { bytes, is_document: true }))
    }
}

/// Whether JSON that has this `start` is an attestation or a bill of materials. They can be many
/// megabytes each, and nothing looks inside them.
fn is_attestation(start: &[u8]) -> bool {
    const FIRST_KEYS: [&[u8]; 7] =
        [b"_type", b"payloadType", b"payload", b"spdxVersion", b"SPDXID", b"bomFormat", b"$schema"];
    start.split(|byte| *byte == b'"').nth(1).is_some_and(|key| FIRST_KEYS.contains(&key))
}

/// The digest that a blob's name claims for its bytes, in a layout, a Zarf package, or as crane and
/// skopeo write it.
pub fn digest_in_name(name: &[u8]) -> Option<Digest> {
    const PREFIXES: [&[u8]; 3] = [b"blobs/sha256/", b"images/blobs/sha256/", b"sha256:"];
    let hex = PREFIXES.iter().find_map(|prefix| name.strip_prefix(*prefix));
    Digest::from_hex(hex.or(name.strip_suffix(b".manifest.json")).unwrap_or(name))
}
