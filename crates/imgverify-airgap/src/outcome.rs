//! What one archive holds and what is wrong with it, with one problem for one cause.

use std::collections::HashSet;

use imgverify_engine::{
    Digest, Platform,
    oci::image::{self, LayerFault},
};

use crate::{catalog, checksum, envelope::Envelope, importer::Refusal, platforms::Misnamed};

#[derive(Default)]
pub struct Outcome {
    /// The id of each image, and what to call it.
    pub images: Vec<(Digest, String)>,
    /// How many charts, files and signatures were only hashed.
    pub artifacts: usize,
    /// The blobs that were checked as part of some image or artifact.
    pub checked: HashSet<Digest>,
    /// The problems of single images and blobs, each with the images that it affects.
    pub of_parts: Vec<(Problem, Vec<Digest>)>,
    /// The problems of the file as a whole, and so of every image in it.
    pub of_file: Vec<Problem>,
}

pub enum Problem {
    Image(image::Problem, Part),
    Catalog(catalog::Problem),
    Refused(Refusal),
    Checksum(checksum::Problem),
    Misnamed(Misnamed),
    /// No pod can ask for an image by these names. The importer may ignore better ones.
    Unreachable {
        names: Vec<String>,
        ignores_tags: bool,
    },
    /// A file in a folder is no archive, and importers do not take it for one.
    PassedOver,
    NotImage,
    Damaged(Loss),
    /// The archive is right on the disk, and wrong in memory.
    Diverged,
    /// Another tar follows the end marker.
    Joined,
}

/// What is lost with the damaged part of an archive.
pub enum Loss {
    /// All its images. These are the expected names that no other archive has.
    Index(Vec<String>),
    Images(Vec<String>),
    OtherBlobs,
    Import,
    Nothing,
}

/// What an image or a blob is to the import.
#[derive(Clone)]
pub enum Part {
    /// An image that was asked for.
    Wanted,
    /// The same, in an entry that the importer drops for its platform.
    Dropped,
    /// A chart, a signature or the like, with its name.
    Artifact(Option<String>),
    /// An image for a platform that was not asked for.
    OtherPlatform(Platform),
    /// The same, which is pushed to a registry with the image.
    Pushed,
    /// A blob that no image needs.
    Unused,
}

impl Outcome {
    pub fn add(&mut self, problems: Vec<image::Problem>, part: &Part, image: Option<Digest>) {
        for problem in problems {
            self.of_parts.push((Problem::Image(problem, part.clone()), Vec::from_iter(image)));
        }
    }

    pub fn add_of_catalog(&mut self, problems: &[catalog::Problem]) {
        for problem in problems {
            let own = Problem::Catalog(problem.clone());
            match problem {
                catalog::Problem::RenamedConfig { found, .. } => {
                    self.of_parts.push((own, vec![*found]))
                }
                _ => self.of_file.push(own),
            }
        }
    }

    /// The problems of images and blobs, from the one at `start` on.
    pub fn of_images(&self, start: usize) -> impl Iterator<Item = &image::Problem> {
        self.of_parts[start..].iter().filter_map(|(problem, _)| match problem {
            Problem::Image(problem, _) => Some(problem),
            _ => None,
        })
    }

    pub fn has_corrupt_blob(&self) -> bool {
        use image::Problem::{Corrupt, ErofsDiffId, Layer};
        self.of_images(0).any(|own| {
            matches!(own, Corrupt(..) | Layer(_, LayerFault::DiffId(_)) | ErofsDiffId { .. })
        })
    }

    /// Reports damage to the file in place of the problems that only follow from it.
    pub fn add_damage(&mut self, envelope: &Envelope) {
        let follows =
            |(problem, _): &mut _| matches!(problem, Problem::Image(own, _) if own.is_of_bytes());
        let consequences: Vec<_> = self.of_parts.extract_if(.., follows).collect();
        let lost: HashSet<Digest> = consequences.iter().flat_map(|(_, ids)| ids).copied().collect();
        if !lost.is_empty() {
            let images = self.images.iter().filter(|(id, _)| lost.contains(id));
            let loss = Loss::Images(images.map(|(_, name)| name.clone()).collect());
            self.of_parts.push((Problem::Damaged(loss), Vec::from_iter(lost)));
        } else if !consequences.is_empty() {
            self.of_file.push(Problem::Damaged(Loss::OtherBlobs));
        } else if envelope.is_harmless() {
            self.of_file.push(Problem::Damaged(Loss::Nothing));
        } else {
            self.of_file.push(Problem::Damaged(Loss::Import));
        }
    }

    /// Each problem, with the images that it affects.
    pub fn into_problems(self) -> impl Iterator<Item = (Problem, Vec<Digest>)> {
        let all: Vec<_> = self.images.iter().map(|(id, _)| *id).collect();
        let of_file = self.of_file.into_iter().map(move |problem| (problem, all.clone()));
        self.of_parts.into_iter().chain(of_file)
    }
}
