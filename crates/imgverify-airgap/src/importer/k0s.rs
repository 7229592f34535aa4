//! k0s hands each file at the top of its `images` folder to containerd as it is, whatever its name.

use imgverify_core::{layer::Compression, report::Draft};

use super::refused;
use crate::{folder::Item, remedy};

pub fn refusal(item: &Item, compression: Compression) -> Option<Draft> {
    let name = item.input.name();
    let depth = item.relative.components().count();
    if depth > 1 {
        let file = item.input.path()?;
        let draft = refused(format!("k0s skips {name}, because it is in a subfolder"))
            .symptom("is a directory");
        return Some(draft.fix(remedy::move_into(file, file.ancestors().nth(depth)?)));
    }
    if compression == Compression::None {
        return None;
    }
    let draft = refused(format!("{name} is {compression}, and k0s imports only plain tar"))
        .symptom("archive/tar: invalid tar header");
    Some(draft.fix(remedy::decompress(&item.input, compression)))
}
