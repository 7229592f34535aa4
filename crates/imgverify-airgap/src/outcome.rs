//! What one archive holds and what is wrong with it, with one finding for one cause.

use std::collections::HashSet;

use imgverify_engine::{
    Digest, Platform, Severity,
    oci::image::{LayerFault, Problem},
    report::{Draft, text},
};

use crate::{contents::Contents, envelope::Envelope, findings};

#[derive(Default)]
pub struct Outcome {
    /// The id of each image, and what to call it.
    pub images: Vec<(Digest, String)>,
    /// How many charts, files and signatures were only hashed.
    pub artifacts: usize,
    /// The blobs that were checked as part of some image or artifact.
    pub checked: HashSet<Digest>,
    /// What is wrong with images and blobs.
    pub of_images: Vec<ImageProblem>,
    /// Findings that say what they affect.
    pub others: Vec<Draft>,
    /// Findings about the file as a whole, and so about every image in it.
    pub of_file: Vec<Draft>,
}

pub struct ImageProblem {
    pub problem: Problem,
    pub part: Part,
    /// The image that it keeps from being used.
    pub image: Option<Digest>,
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
    pub fn add(&mut self, problems: Vec<Problem>, part: &Part, image: Option<Digest>) {
        for problem in problems {
            self.of_images.push(ImageProblem { problem, part: part.clone(), image });
        }
    }

    pub fn has_corrupt_blob(&self) -> bool {
        self.of_images.iter().any(|each| {
            matches!(
                each.problem,
                Problem::Corrupt(..)
                    | Problem::Layer(_, LayerFault::DiffId(_))
                    | Problem::ErofsDiffId { .. }
            )
        })
    }

    /// Reports damage to the file in place of the findings that only follow from it.
    pub fn add_damage(&mut self, damage: Draft, envelope: &Envelope) {
        let consequences: Vec<_> =
            self.of_images.extract_if(.., |each| each.problem.is_of_bytes()).collect();
        let lost: HashSet<Digest> = consequences.iter().filter_map(|each| each.image).collect();
        let damage = if !lost.is_empty() {
            let images = self.images.iter().filter(|(id, _)| lost.contains(id));
            let labels = text::some_of(images.map(|(_, label)| label), 20);
            return self.others.push(damage.cause(format!("lost: {labels}")).images(lost));
        } else if !consequences.is_empty() {
            damage.cause("every image is whole, but other blobs are lost")
        } else if envelope.is_harmless() {
            damage
                .severity(Severity::Warning)
                .cause("every image is whole, and importers do not notice")
        } else {
            damage.cause("every image is whole, but the import can fail")
        };
        self.of_file.push(damage);
    }

    /// The findings. One about the file is given all the file's images.
    pub fn into_findings(self, contents: &Contents) -> impl Iterator<Item = Draft> {
        let of_file = self.of_file.into_iter().map(move |draft| {
            if !draft.0.images.is_empty() {
                return draft;
            }
            draft.images(self.images.iter().map(|(id, _)| *id))
        });
        let of_images = self.of_images.into_iter();
        let of_images = of_images
            .map(|each| findings::of_image(&each.problem, &each.part, contents).images(each.image));
        of_images.chain(self.others).chain(of_file)
    }
}
