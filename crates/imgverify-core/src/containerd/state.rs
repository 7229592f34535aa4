//! Files that containerd trusts without a check, and would make anew if they were gone.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Result, Run,
    fs::disk,
    layer::codec::{self, Compression, Zstd},
    oci::{
        digest::Hasher,
        image::{Document, json},
    },
};

use super::content;

const UUID: &str = "io.containerd.grpc.v1.introspection/uuid";
/// How the refs of pulls and imports begin. Those of other writers may end in a digest that is not
/// their content's.
const REF_KINDS: [&str; 7] =
    ["layer-", "manifest-", "index-", "config-", "attestation-", "unknown-", "tar-blobs/"];
/// The largest small file, and the largest tar that is all zeros.
const SMALL: u64 = 10240;
/// A part of a blob is decompressed up to this many times its size.
const EXPANSION: u64 = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadState {
    /// The file, or the ingest's folder.
    pub path: PathBuf,
    pub(crate) kind: StateFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StateFault {
    /// The daemon's id is no UUID.
    Uuid,
    /// Releases since 1.6.35 and 1.7.21 replace an empty one.
    EmptyUuid,
    /// An unfinished download of this blob has bytes that are not the blob's.
    Ingest(Digest),
}

pub(crate) fn bad_uuid(root: &Path) -> Option<BadState> {
    let path = root.join(UUID);
    let kind = match small_file(&path)?.as_slice() {
        [] => StateFault::EmptyUuid,
        text if uuid::Uuid::try_parse_ascii(text).is_err() => StateFault::Uuid,
        _ => return None,
    };
    Some(BadState { path, kind })
}

/// A pull goes on from the end of its ingest, and keeps the ingest when the commit fails.
pub(crate) fn bad_ingests(root: &Path, run: &Run) -> Result<Vec<BadState>> {
    let entries = root.join(content::FOLDER).join("ingest").read_dir();
    let mut bad = Vec::new();
    for path in entries.into_iter().flatten().flatten().map(|entry| entry.path()) {
        if let Some(digest) = wrong_ingest(root, &path, run) {
            bad.push(BadState { path, kind: StateFault::Ingest(digest) });
        }
        run.proceed()?;
    }
    bad.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(bad)
}

fn small_file(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    disk::open_regular(path).ok()?.take(SMALL).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// The blob that the ingest in `folder` is for, if it cannot become that blob.
fn wrong_ingest(root: &Path, folder: &Path, run: &Run) -> Option<Digest> {
    let text = |name| String::from_utf8(small_file(&folder.join(name))?).ok();
    // The file has NAMESPACE/NUMBER/REF.
    let own_ref = text("ref")?.splitn(3, '/').nth(2)?.to_owned();
    let kind = REF_KINDS.into_iter().find(|kind| own_ref.starts_with(kind))?;
    let digest = Digest::from_hex(own_ref.rsplit([':', '/']).next()?)?;
    // A pull always writes it, and a power cut may empty it.
    let total = text("total").and_then(|total| total.parse::<u64>().ok());

    let data = disk::open_regular(&folder.join("data")).ok()?;
    let version = |data: &File| data.metadata().ok().map(|own| (own.len(), own.modified().ok()));
    let before @ (size, _) = version(&data)?;
    let mut input = BufReader::new(run.reading().stream(&data, size).take(size));
    let is_wrong = match total {
        _ if size == 0 => false,
        Some(total) if size < total => match kind {
            "layer-" => {
                total > SMALL && is_no_layer(&mut input, size).ok()? && !is_opaque(root, digest)
            }
            "manifest-" | "index-" | "config-" => {
                input.fill_buf().ok()?.trim_ascii_start().first().is_some_and(|byte| *byte != b'{')
            }
            _ => false,
        },
        _ => hash(&mut input, run).ok()? != digest,
    };
    // A writer may have started again meanwhile.
    (is_wrong && version(&data)? == before).then_some(digest)
}

fn hash(input: &mut impl BufRead, run: &Run) -> io::Result<Digest> {
    let mut hasher = Hasher::default();
    loop {
        run.proceed().map_err(io::Error::other)?;
        let bytes = input.fill_buf()?;
        let size = bytes.len();
        if size == 0 {
            return Ok(hasher.finish());
        }
        hasher.update(bytes);
        input.consume(size);
        run.throttle(size as u64);
    }
}

/// Whether a manifest says that this layer is no tar, as an encrypted or an erofs one is not.
fn is_opaque(root: &Path, layer: Digest) -> bool {
    let documents =
        content::files(root).into_iter().filter_map(|own| content::read_json(root, own));
    let manifests = documents.filter_map(|bytes| json::decode::<Document>(&bytes).ok());
    manifests.flat_map(|own| own.layers).any(|own| own.sha256() == Some(layer) && !own.is_layer())
}

/// Whether no layer begins with these `size` bytes.
fn is_no_layer(input: &mut impl BufRead, size: u64) -> io::Result<bool> {
    let (head, most) = (input.fill_buf()?, size.saturating_mul(EXPANSION));
    let compression = Compression::sniff(head);
    let is_no_tar = head.get(257..262).is_some_and(|magic| magic != b"ustar");
    let input = input.chain(BufReader::new(NotYetWritten));
    let decoded = match compression {
        Compression::Gzip => io::copy(&mut codec::gzip(input).take(most), &mut io::sink()),
        Compression::Zstd => Zstd::new(input, &mut 0)
            .and_then(|decoder| io::copy(&mut decoder.take(most), &mut io::sink())),
        _ => return Ok(is_no_tar),
    };
    Ok(decoded.is_err_and(|error| error.raw_os_error().is_none()))
}

/// The rest of an unfinished download. It fails as a file does, so that a decoder blames no byte.
struct NotYetWritten;

impl Read for NotYetWritten {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(rustix::io::Errno::NODATA.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn no_beginning_of_a_good_layer_is_wrong() {
        let mut random = fastrand::Rng::with_seed(22);
        let plain: Vec<u8> = (0..200_000).map(|_| random.u8(b'a'..b'k')).collect();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        let is_wrong = |mut bytes: &[u8]| {
            let size = bytes.len() as u64;
            is_no_layer(&mut bytes, size).unwrap()
        };
        for blob in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap()] {
            for size in (0..40).chain((0..40).map(|_| random.usize(..blob.len()))) {
                assert!(!is_wrong(&blob[..size]), "{size}");
            }
            assert!(is_wrong(&[&blob[..], &[0; 9000][..]].concat()));
        }
        assert!(!is_wrong(&testkit::Layer::new().file("text", &plain).tar()[..9000]));
        assert!(is_wrong(&plain));
        assert!(is_wrong(&[0; 9000]));
    }
}
