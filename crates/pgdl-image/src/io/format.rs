//! Detects the image format from the extension of a path.

use std::path::Path;

use super::header::{AxisSource, Header};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ImageFormat {
    Nifti { is_pair: bool, is_gzipped: bool },
    Npy,
    Cfl,
    Png,
    Tiff { is_ome: bool },
    Dicom,
}

/// If one extension is a suffix of another, the longer one comes first.
const EXTENSIONS: [(&str, ImageFormat); 18] = [
    (".nii", ImageFormat::Nifti { is_pair: false, is_gzipped: false }),
    (".nii.gz", ImageFormat::Nifti { is_pair: false, is_gzipped: true }),
    (".hdr", ImageFormat::Nifti { is_pair: true, is_gzipped: false }),
    (".img", ImageFormat::Nifti { is_pair: true, is_gzipped: false }),
    (".hdr.gz", ImageFormat::Nifti { is_pair: true, is_gzipped: true }),
    (".img.gz", ImageFormat::Nifti { is_pair: true, is_gzipped: true }),
    (".npy", ImageFormat::Npy),
    (".cfl", ImageFormat::Cfl),
    (".png", ImageFormat::Png),
    (".ome.tif", ImageFormat::Tiff { is_ome: true }),
    (".ome.tiff", ImageFormat::Tiff { is_ome: true }),
    (".ome.btf", ImageFormat::Tiff { is_ome: true }),
    (".tif", ImageFormat::Tiff { is_ome: false }),
    (".tiff", ImageFormat::Tiff { is_ome: false }),
    (".btf", ImageFormat::Tiff { is_ome: false }),
    (".dcm", ImageFormat::Dicom),
    (".dicom", ImageFormat::Dicom),
    (".ima", ImageFormat::Dicom),
];

impl ImageFormat {
    /// Returns the image extension of `path`, in lower case, and its format.
    pub fn match_extension(path: &Path) -> Option<(&'static str, Self)> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        EXTENSIONS.into_iter().find(|(extension, _)| name.ends_with(extension))
    }

    pub fn from_path(path: &Path) -> Option<Self> {
        Self::match_extension(path).map(|(_, format)| format)
    }
}

/// Returns the file name of `path` without its image extension, such as `.nii.gz`, or `None` if it
/// has no image extension.
pub fn get_image_stem(path: &Path) -> Option<&Path> {
    let (extension, _) = ImageFormat::match_extension(path)?;
    let name = Path::new(path.file_name()?);
    extension.matches('.').try_fold(name, |name, _| name.file_stem().map(Path::new))
}

/// Returns whether [`write`](super::write) creates exactly one file for `path`.
pub fn is_single_file_output(path: &Path) -> bool {
    !matches!(
        ImageFormat::from_path(path),
        None | Some(
            ImageFormat::Dicom | ImageFormat::Cfl | ImageFormat::Nifti { is_pair: true, .. }
        )
    )
}

/// Returns the extension and the contents of each BIDS sidecar that `header` provides for an output at
/// `path`. Only a NIfTI file from DICOM has any.
pub fn get_bids_sidecars<'a>(header: &'a Header, path: &Path) -> &'a [(&'static str, String)] {
    let is_nifti = matches!(ImageFormat::from_path(path), Some(ImageFormat::Nifti { .. }));
    let metadata = header.source_format.metadata();
    metadata
        .filter(|_| is_nifti && header.axis_source != AxisSource::User)
        .map_or(&[], |metadata| metadata.get_bids_sidecars())
}
