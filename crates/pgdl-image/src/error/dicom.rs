//! Reasons for which a DICOM file or series cannot be read.

use std::path::PathBuf;
use std::sync::Arc;

use pgdl_core::{ErrorKind, format_significant_digits};

use super::FileError;

const DECOMPRESS_HINT: &str = "decompress the file first, for example with `gdcmconv --raw`";

/// Reasons for which a DICOM file or series cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DicomError {
    /// The file has neither a known extension nor a DICOM header.
    #[error("unknown image format; pgdl reads NIfTI, DICOM, TIFF, NPY and PNG")]
    UnknownFormat,
    /// The file is a DICOM object other than an image, such as a structured report.
    #[error("the DICOM file has no pixel data; specify an image file or its directory")]
    NoPixelData,
    /// The directory tree has no DICOM file with pixel data.
    #[error(
        "the directory contains no DICOM images; to read files of another format, specify them, \
         for example {}",
        directory.join("*.nii.gz").display()
    )]
    NoImagesInDirectory { directory: PathBuf },
    /// A file of the series failed to parse when its directory was scanned. The cause is shared,
    /// because every attempt to open the series returns it.
    #[error(transparent)]
    UnreadableFile(Arc<FileError>),
    /// The directory tree has more entries than are scanned.
    #[error("the file count exceeds the limit of {limit}; specify a subdirectory")]
    TooManyFiles { limit: usize },
    /// A multi-frame file has more frames than are supported.
    #[error("frame count {frame_count} exceeds the limit of {limit}; split the file")]
    TooManyFrames { frame_count: usize, limit: usize },
    /// A series splits into more stacks than are supported.
    #[error(
        "a series has more than {limit} distinct image sizes or orientations; specify its files \
         individually"
    )]
    TooManyStacks { limit: usize },
    /// A deflated dataset is too large to be inflated in memory.
    #[error(
        "the inflated dataset reaches the limit of {} GiB; decompress the file first",
        limit_bytes >> 30
    )]
    InflatedDatasetTooLarge { limit_bytes: u64 },
    /// The transfer syntax `1.2.840.10008.1.2.4.<uid_suffix>` has no decoder.
    #[error("transfer syntax 1.2.840.10008.1.2.4.{uid_suffix} is not supported; {DECOMPRESS_HINT}")]
    UnsupportedTransferSyntax { uid_suffix: u8 },
    /// The pixel data is encapsulated in an unknown transfer syntax. The UID is omitted, because
    /// text from the file could identify a patient.
    #[error("the transfer syntax of the compressed pixel data is not supported; {DECOMPRESS_HINT}")]
    UnknownTransferSyntax,
    /// No sample type has this size.
    #[error("Bits Allocated {bits_allocated} is not supported; export the image again")]
    UnsupportedBitDepth { bits_allocated: usize },
    /// A YBR image does not have three unsigned 8-bit samples per pixel.
    #[error(
        "YBR color requires 3 unsigned samples of 8 bits per pixel, got {samples_per_pixel} of \
         {bits_allocated} bits; export the image as RGB"
    )]
    UnsupportedYbrFormat { samples_per_pixel: usize, bits_allocated: usize },
    /// A JPEG-LS image is not greyscale.
    #[error(
        "JPEG-LS is supported for 1 sample per pixel, got {samples_per_pixel}; decompress the \
         file first, for example with `dcmdjpls`"
    )]
    UnsupportedColorJpegLs { samples_per_pixel: usize },
    /// A lookup table has fewer entries than its descriptor declares.
    #[error(
        "the lookup table of {entry_count} entries is segmented or truncated; export the image \
         without a lookup table"
    )]
    IncompleteLookupTable { entry_count: usize },
    /// A series mixes palette color and greyscale slices.
    #[error("only some slices have a color palette; move those to a separate directory")]
    InconsistentPalette,
    /// A Siemens mosaic lacks the private attributes that give its slice count.
    #[error("the Siemens mosaic has no slice count; export it again with its private attributes")]
    MissingMosaicSliceCount,
    /// One position has more or fewer slices than the median. `position_number` is 1-based.
    #[error(
        "a slice is {}: position {position_number} of {position_count} has slice count \
         {slice_count}, expected {expected_slice_count}; restore or remove files until every \
         volume is complete",
        if slice_count < expected_slice_count { "missing" } else { "duplicated" }
    )]
    SliceCountMismatch {
        position_number: usize,
        position_count: usize,
        slice_count: usize,
        expected_slice_count: usize,
    },
    /// The slices of a volume were acquired differently. `volume_number` is 1-based.
    #[error(
        "the slices of volume {volume_number} differ in their {property}, so the files cannot be \
         ordered with certainty; check for missing or foreign files"
    )]
    MixedVolume { volume_number: usize, property: &'static str },
    /// Only irregular instance numbers distinguish two volumes. `volume_number` is 1-based.
    #[error(
        "only irregular instance numbers distinguish volume {volume_number} from the next, so the \
         files cannot be ordered with certainty; export them again with their private attributes"
    )]
    AmbiguousVolumes { volume_number: usize },
    /// Coplanar slices are too far apart to be time points of one slice.
    #[error(
        "the series has several stacks with different in-plane positions; move each to a separate \
         directory"
    )]
    MultipleStacks,
    /// A gap is a multiple of the slice spacing. `slice_number` is 1-based. The
    /// `allows_uneven_spacing` option suppresses this error.
    #[error(
        "a slice is missing after slice {slice_number} of {slice_count}: the gap is {} mm and the \
         slice spacing is {} mm; restore the file",
        format_significant_digits(*gap_mm),
        format_significant_digits(*spacing_mm)
    )]
    MissingSlice { slice_number: usize, slice_count: usize, gap_mm: f64, spacing_mm: f64 },
    /// The slice origins are not on one line. The `allows_uneven_spacing` option suppresses this
    /// error.
    #[error(
        "the slice spacing is uniform, but the slice positions are not collinear; resample the \
         slices"
    )]
    NonCollinearSlices,
    /// The slice spacing varies. The `allows_uneven_spacing` option suppresses this error.
    #[error(
        "the slice spacing is uneven, from {} to {} mm; move each uniformly spaced range to a \
         separate directory",
        format_significant_digits(*min_spacing_mm),
        format_significant_digits(*max_spacing_mm)
    )]
    UnevenSpacing { min_spacing_mm: f64, max_spacing_mm: f64 },
}

impl DicomError {
    /// Returns the class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::UnreadableFile(cause) => cause.kind(),
            _ => ErrorKind::InvalidInput,
        }
    }
}
