//! Reads an archive front to back, through its compression, and notes where it breaks.

use std::{
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use imgverify_engine::{
    Result,
    layer::{
        Compression, Pass, Source,
        tar::{self, EntryType, Header},
    },
    oci::digest::Hasher,
    run::{error, limit},
};

use super::{
    decoder,
    member::{Member, Place, Reading, Tally, tar_follows},
};
use crate::envelope::{Damage, Envelope};

const BUFFER: usize = 128 << 10;
/// Enough of a file's start to say what it is.
const HEAD: u64 = 1024;

/// Why a walk over the members did not reach the end of the tar.
struct Failure {
    error: io::Error,
    /// The member that was being read.
    inside: Option<Vec<u8>>,
}

/// `size` is that of the input, where it is known.
pub fn read<T>(
    name: &Path,
    input: impl Read,
    size: Option<u64>,
    reading: &Reading<'_, T>,
) -> Result<(Envelope, Vec<Member<T>>)> {
    let run = reading.run;
    let mut envelope = Envelope::default();
    let mut stored = Source::new(input, run);
    stored.metered = true;
    stored.hasher = reading.checksum.then(Hasher::default);
    let mut magic = Vec::new();
    // A failure here stays in `stored`, and is reported below.
    let _ = (&mut stored).take(8).read_to_end(&mut magic);
    envelope.compression = Compression::sniff(&magic);

    let buffered = BufReader::with_capacity(BUFFER, magic.chain(&mut stored));
    let decoder = decoder::decoder(envelope.compression, buffered, &mut envelope.largest_window);
    let mut decoded = Source::new(decoder.map_err(error::reading(name))?, run);
    let _ = (&mut decoded).take(HEAD).read_to_end(&mut envelope.head);
    // The size of a stream is not known, so there the run's own count is the only bound.
    let budget = size.map_or(u64::MAX, limit::unpacked_size);
    let tar = BufReader::with_capacity(BUFFER, envelope.head.chain(&mut decoded));
    let mut reader = tar::Reader::new(tar, budget);
    let mut members = Vec::new();
    let failure = walk(&mut reader, &mut members, reading)?;
    if (reading.is_done)() {
        return Ok((Envelope::default(), members));
    }
    envelope.end_marker = reader.saw_end_marker() && failure.is_none();
    let offset = reader.offset();
    let mut rest = reader.into_inner();
    envelope.joined = envelope.end_marker && tar_follows(&mut rest);

    let mut passed_limit = failure.as_ref().and_then(|failure| tar::limit_in(&failure.error));
    if passed_limit.is_none() && !envelope.joined {
        // The rest is decoded too: a checksum at its end tells a damaged file from a wrong one.
        let drained = tar::drain(&mut rest);
        if let (Err(error), None) = (drained, &failure) {
            passed_limit = tar::limit_in(&error);
        }
    }
    drop(rest);
    let undecodable = decoded.failure.take();
    drop(decoded);

    run.proceed()?;
    if let Some(limit) = undecodable.as_ref().and_then(tar::limit_in).or(passed_limit) {
        return Err(error::past_limit(limit, name.display()));
    }
    let (stopped_at, ran_out) = (stored.size, stored.ended);
    if reading.checksum || stored.failure.is_some() {
        envelope.checksum = stored.finish().map_err(error::reading(name))?;
    }
    envelope.size = size.unwrap_or(stored.size);
    let is_cut = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
    envelope.damage = match (undecodable, failure) {
        (None, None) => None,
        (Some(error), failure) if ran_out && is_cut(&error) => {
            Some(Damage::Cut { inside: failure.and_then(|failure| failure.inside) })
        }
        (Some(error), _) => Some(Damage::Undecodable { before: stopped_at, why: error }),
        (None, Some(Failure { error, inside })) if is_cut(&error) => Some(Damage::Cut { inside }),
        (None, Some(_)) => Some(Damage::BadHeader { before: offset }),
    };
    Ok((envelope, members))
}

/// Visits the members as they come.
fn walk<T>(
    reader: &mut tar::Reader<impl BufRead>,
    members: &mut Vec<Member<T>>,
    reading: &Reading<'_, T>,
) -> Result<Option<Failure>> {
    let run = reading.run;
    let mut tally = Tally::default();
    while !(reading.is_done)() {
        let header = match reader.next_header() {
            Ok(Some(header)) => header,
            Ok(None) => break,
            Err(error) => return Ok(Some(Failure { error, inside: None })),
        };
        if let Err(limit) = tally.add(&header).and(run.charge(uncounted_size(&header))) {
            return Ok(Some(Failure { error: io::Error::other(limit), inside: None }));
        }
        let mut file = None;
        if header.kind == EntryType::Regular {
            let place = Place { position: members.len(), name: &header.path };
            let two_threads = run.jobs > 1;
            let pass = Pass { two_threads, metered: false, ..Pass::new(run, header.size) };
            match (reading.visit)(place, pass, reader)? {
                Ok(made) => file = Some(made),
                Err(error) => return Ok(Some(Failure { error, inside: Some(header.path) })),
            }
        }
        members.push(Member::new(header, file));
    }
    Ok(None)
}

/// A layer pass counts the bytes that it decodes, but not holes or bodies that are skipped.
fn uncounted_size(header: &Header) -> u64 {
    if header.sparse || header.kind != EntryType::Regular { header.size } else { 0 }
}
