//! Writes the gradient tables and the BIDS metadata of an image beside its output.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::GlobalArgs;
use super::error::{CliError, CliResult};
use super::jobs::{BatchJob, compute_path_key};
use crate::io::{self, Header, Output};

const EXTENSIONS: [&str; 3] = ["bval", "bvec", "json"];

/// A pending copy of one sidecar file.
pub struct SidecarCopy {
    contents: Vec<u8>,
    output: Output,
}

fn build_sidecar_path(image_path: &Path, extension: &str) -> Option<PathBuf> {
    let stem = io::get_image_stem(image_path)?;
    Some(image_path.with_file_name(stem).with_added_extension(extension))
}

fn has_contents(path: &Path, contents: &[u8]) -> bool {
    path.is_file() && fs::read(path).is_ok_and(|existing| existing == contents)
}

/// Checks that no two of `jobs` would share sidecars beside their outputs, unless their inputs do.
pub fn validate_sidecar_paths(jobs: &[BatchJob]) -> CliResult<()> {
    let has_sidecars = |path| {
        EXTENSIONS
            .iter()
            .filter_map(|extension| build_sidecar_path(path, extension))
            .any(|path| path.is_file())
    };
    let compute_key =
        |path| build_sidecar_path(path, EXTENSIONS[0]).map(|path| compute_path_key(&path));
    let mut inputs_by_output = HashMap::new();
    for BatchJob { input_path, output_path, .. } in jobs {
        if let Some(first_input) = inputs_by_output.insert(compute_key(output_path), input_path)
            && compute_key(first_input) != compute_key(input_path)
            && (has_sidecars(first_input) || has_sidecars(input_path))
        {
            return Err(CliError::OutputNameCollision {
                path: build_sidecar_path(output_path, "*").unwrap_or_default(),
                first_input: first_input.clone(),
                second_input: input_path.clone(),
            });
        }
    }
    Ok(())
}

/// Collects the sidecars that `header` provides, or else those beside `input_path`, and checks that they
/// can be written beside `output_path`. An identical file that is already there needs no copy.
pub fn prepare_sidecar_copies(
    header: &Header,
    input_path: Option<&Path>,
    output_path: &Path,
    global: &GlobalArgs,
) -> CliResult<Vec<SidecarCopy>> {
    let (mut copies, provided) = (Vec::new(), io::get_bids_sidecars(header, output_path));
    for extension in EXTENSIONS.into_iter().filter(|_| input_path.is_some() || !provided.is_empty())
    {
        let Some(destination) = build_sidecar_path(output_path, extension) else { continue };
        let source = input_path.and_then(|path| build_sidecar_path(path, extension));
        let contents = match provided.iter().find(|(other, _)| *other == extension) {
            Some((_, text)) => Some(text.clone().into_bytes()),
            None => source
                .filter(|path| provided.is_empty() && path.is_file())
                .map(|path| fs::read(&path).map_err(|cause| CliError::ReadSidecar { path, cause }))
                .transpose()?,
        };
        if let Some(contents) = contents {
            if !has_contents(&destination, &contents) {
                copies.push(SidecarCopy { contents, output: global.create_output(destination)? });
            }
        } else if destination.is_file() {
            log::warn!("{}: is kept, but does not come from the input", destination.display());
        }
    }
    Ok(copies)
}

impl SidecarCopy {
    /// Writes the copy, unless an earlier job of the batch has written the same file.
    pub fn write_file(self) -> CliResult<()> {
        if !has_contents(self.output.path(), &self.contents) {
            self.output.write_with(|file| file.write_all(&self.contents))?;
        }
        Ok(())
    }
}
