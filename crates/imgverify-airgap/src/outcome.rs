//! What one archive holds and what is wrong with it, with one finding for one cause.

use std::collections::HashSet;

use imgverify_engine::{
    Code, Digest, Severity,
    report::{Draft, text},
};

use crate::envelope::Envelope;

#[derive(Default)]
pub struct Outcome {
    /// The id of each image, and what to call it.
    pub images: Vec<(Digest, String)>,
    /// How many charts, files and signatures were only hashed.
    pub artifacts: usize,
    /// The blobs that were checked as part of some image or artifact.
    pub checked: HashSet<Digest>,
    /// Findings about single images and blobs.
    pub of_images: Vec<Draft>,
    /// Findings about the file as a whole, and so about every image in it.
    pub of_file: Vec<Draft>,
}

impl Outcome {
    pub fn has_corrupt_blob(&self) -> bool {
        self.of_images
            .iter()
            .any(|Draft(problem)| matches!(problem.code, Code::BlobCorrupt | Code::DiffIdMismatch))
    }

    /// Reports damage to the file in place of the findings that only follow from it.
    pub fn add_damage(&mut self, damage: Draft, envelope: &Envelope) {
        let is_consequence = |Draft(problem): &mut Draft| {
            let is_about_content = matches!(
                problem.code,
                Code::BlobMissing
                    | Code::BlobCorrupt
                    | Code::ManifestInvalid
                    | Code::ConfigInvalid
                    | Code::DiffIdMismatch
                    | Code::LayerInvalid
            );
            is_about_content && problem.severity == Severity::Error
        };
        let consequences: Vec<Draft> = self.of_images.extract_if(.., is_consequence).collect();
        let lost: HashSet<Digest> =
            consequences.iter().flat_map(|problem| &problem.0.images).copied().collect();
        let damage = if !lost.is_empty() {
            let images = self.images.iter().filter(|(id, _)| lost.contains(id));
            let labels = text::some_of(images.map(|(_, label)| label), 20);
            damage.cause(format!("lost: {labels}")).images(lost)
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
    pub fn into_findings(self) -> impl Iterator<Item = Draft> {
        let of_file = self.of_file.into_iter().map(move |draft| {
            if !draft.0.images.is_empty() {
                return draft;
            }
            draft.images(self.images.iter().map(|(id, _)| *id))
        });
        self.of_images.into_iter().chain(of_file)
    }
}
