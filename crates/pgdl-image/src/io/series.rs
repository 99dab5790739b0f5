//! Lists and selects the images at a path. A DICOM directory or a TIFF file may contain several.

use std::fmt;
use std::path::{Path, PathBuf};

use super::complex::ComplexPart;
use super::format::ImageFormat;
use super::source::{OpenedImage, Source};
use super::{Axes, cfl, dicom, nifti, npy, png, tiff};
use crate::Result;
use crate::error::file::{FileError, FileResult, catch_decoder_panic};

/// Options that control how a file is interpreted.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The meaning of each axis of the array. Overrides the axes in the file and the defaults.
    pub axes: Option<Axes>,
    /// Whether to stack DICOM slices even if some are missing or their spacing is uneven. Only the
    /// positions of the first and the last slice are then guaranteed to be exact.
    pub allows_uneven_spacing: bool,
    /// The part to read from a complex NPY or NIfTI file. Must be `None` for a real one.
    pub complex_part: Option<ComplexPart>,
}

/// One of the images at a path.
pub struct Series {
    path: PathBuf,
    entry: SeriesEntry,
}

type SeriesOpener = dyn Fn(&ReadOptions) -> FileResult<OpenedImage> + Send + Sync;

/// A series as its format lists it, before it is opened.
pub(crate) struct SeriesEntry {
    pub name: String,
    pub summary: String,
    pub files: Vec<PathBuf>,
    pub opener: Box<SeriesOpener>,
}

impl Series {
    /// Finds all series at `path`. The result is never empty.
    pub fn find_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        let entries = catch_decoder_panic(|| list_series_entries(path))
            .map_err(|error| error.with_path(path))?;
        Ok(entries.into_iter().map(|entry| Self { path: path.to_owned(), entry }).collect())
    }

    /// Finds the series at `path` that have one of `names`, or the only series if `names` is empty.
    /// An error lists the available series.
    pub fn find_by_names(path: impl AsRef<Path>, names: &[String]) -> Result<Vec<Self>> {
        let mut all_series = Self::find_all(&path)?;
        let list_series = || {
            all_series
                .iter()
                .map(|series| (series.name().into(), series.summary().into()))
                .collect()
        };
        let unknown_name =
            names.iter().find(|name| !all_series.iter().any(|series| series.has_name(name)));
        let cause = match unknown_name {
            Some(name) => {
                FileError::UnknownSeries { name: name.clone(), available_series: list_series() }
            }
            None if names.is_empty() && all_series.len() > 1 => {
                FileError::AmbiguousSeries { available_series: list_series() }
            }
            None => {
                all_series.retain(|series| {
                    names.is_empty() || names.iter().any(|name| series.has_name(name))
                });
                return Ok(all_series);
            }
        };
        Err(cause.with_path(path.as_ref()))
    }

    fn has_name(&self, name: &str) -> bool {
        self.name().eq_ignore_ascii_case(name.trim())
    }

    /// Returns the series number, followed by a letter if several images have that number.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// Returns a description that distinguishes this series. It does not identify the patient.
    pub fn summary(&self) -> &str {
        &self.entry.summary
    }

    /// Reads and validates the header of this series.
    pub fn open(&self, options: &ReadOptions) -> Result<Source> {
        let open_source = || {
            let (opened_image, files) = ((self.entry.opener)(options)?, self.entry.files.clone());
            Source::new(&self.path, files, opened_image, options.axes.as_ref())
        };
        catch_decoder_panic(open_source).map_err(|error| error.with_path(&self.path))
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.entry.name, self.entry.summary)
    }
}

fn list_series_entries(path: &Path) -> FileResult<Vec<SeriesEntry>> {
    type ImageOpener = fn(&Path, Option<ComplexPart>) -> FileResult<OpenedImage>;
    let list_single_entry = |files, open_image: ImageOpener| {
        let path = path.to_owned();
        let opener = Box::new(move |options: &ReadOptions| open_image(&path, options.complex_part));
        Ok(vec![SeriesEntry { name: "1".into(), summary: "the only image".into(), files, opener }])
    };
    match ImageFormat::from_path(path).filter(|_| !path.is_dir()) {
        Some(ImageFormat::Nifti { .. }) => {
            list_single_entry(nifti::resolve_image_files(path), nifti::open_nifti)
        }
        Some(ImageFormat::Npy) => list_single_entry(vec![path.to_owned()], npy::open_npy),
        Some(ImageFormat::Cfl) => {
            list_single_entry(vec![path.to_owned(), path.with_extension("hdr")], cfl::open_cfl)
        }
        Some(ImageFormat::Png) => {
            list_single_entry(vec![path.to_owned()], |path, _| png::open_png(path))
        }
        Some(ImageFormat::Tiff { .. }) => tiff::list_tiff_series(path),
        // DICOM files from scanners have arbitrary names.
        Some(ImageFormat::Dicom) | None => dicom::list_dicom_series(path),
    }
}
