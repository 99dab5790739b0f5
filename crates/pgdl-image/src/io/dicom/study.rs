//! Scans a file or directory tree, and groups the DICOM images into series and stacks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dicom_dictionary_std::tags;
use pgdl_core::ensure;
use rayon::prelude::*;
use walkdir::WalkDir;

use super::attributes::DicomAttributes;
use super::dataset::DicomDataset;
use super::diffusion::DiffusionWeighting;
use super::instance::{DicomInstance, parse_modality};
use super::series;
use super::slices::DicomSlice;
use super::vendor::GE_COMPLEX_COMPONENT;
use crate::error::DicomError;
use crate::error::file::{FileError, FileResult};
use crate::io::ReadOptions;
use crate::io::format::ImageFormat;
use crate::io::series::SeriesEntry;

const MAX_FILES: usize = 1 << 20;
/// The largest difference between the direction cosines of slices in one stack.
const DIRECTION_COSINE_TOLERANCE: f64 = 0.01;
/// Bounds the time to match slices to stacks. A series with more stacks does not consist of
/// volumes.
const MAX_STACKS_PER_SERIES: usize = 1000;

enum ScannedFile {
    Image(Arc<DicomInstance>),
    Unreadable {
        path: PathBuf,
        /// The attributes that were parsed before the error.
        attributes: DicomAttributes,
        error: FileError,
    },
    Ignored,
}

/// The Series Number and the Series Instance UID.
type SeriesKey = (usize, String);

/// The slices of one series, partitioned into stacks that can each form an image.
#[derive(Default)]
struct SeriesGroup {
    stacks: Vec<Vec<DicomSlice>>,
    /// An unreadable file of the series, which makes every stack fail to open.
    read_error: Option<(PathBuf, Arc<FileError>)>,
    modality: &'static str,
}

/// Lists the stacks in the file or directory at `path`. Each is named by its series number, with an
/// alphabetic suffix if several stacks have that number.
pub(crate) fn list_dicom_series(path: &Path) -> FileResult<Vec<SeriesEntry>> {
    let scanned_files: Vec<ScannedFile> = if path.is_dir() {
        list_files_recursively(path)?.into_par_iter().map(|file| scan_file(file, false)).collect()
    } else {
        match scan_file(path.to_owned(), true) {
            ScannedFile::Unreadable { error, .. } => return Err(error),
            scanned_file => vec![scanned_file],
        }
    };
    let groups = group_by_series(scanned_files)?;
    ensure!(!groups.is_empty(), DicomError::NoImagesInDirectory { directory: path.to_owned() });
    let mut numbered_entries = Vec::new();
    for ((series_number, _), group) in groups {
        numbered_entries.extend(group.into_entries().map(|entry| (series_number, entry)));
    }
    for entries in numbered_entries.chunk_by_mut(|a, b| a.0 == b.0) {
        let needs_suffix = entries.len() > 1;
        for (index, (series_number, entry)) in entries.iter_mut().enumerate() {
            let suffix = if needs_suffix { format_alphabetic_suffix(index) } else { String::new() };
            entry.name = format!("{series_number}{suffix}");
        }
    }
    Ok(numbered_entries.into_iter().map(|(_, entry)| entry).collect())
}

/// Groups `scanned_files` by series, and skips duplicates. An unreadable file without a series
/// number is assigned to the series in its directory if there is exactly one.
fn group_by_series(
    mut scanned_files: Vec<ScannedFile>,
) -> FileResult<BTreeMap<SeriesKey, SeriesGroup>> {
    let mut groups = BTreeMap::<SeriesKey, SeriesGroup>::new();
    let mut deduplication_keys = HashSet::new();
    let mut series_by_directory = HashMap::<_, HashSet<SeriesKey>>::new();
    let get_directory = |path: &Path| path.parent().map(Path::to_owned);
    scanned_files.sort_by_key(|file| matches!(file, ScannedFile::Unreadable { .. }));
    for file in scanned_files {
        match file {
            ScannedFile::Image(instance)
                if deduplication_keys.insert(build_deduplication_key(
                    &instance.path,
                    &instance.shared_attributes,
                )) =>
            {
                let series_key = build_series_key(&instance.shared_attributes);
                series_by_directory
                    .entry(get_directory(&instance.path))
                    .or_default()
                    .insert(series_key.clone());
                let group = groups.entry(series_key).or_default();
                group.modality = parse_modality(&instance.shared_attributes);
                DicomSlice::iter_from_instance(&instance)
                    .try_for_each(|slice| group.insert_slice(slice))?;
            }
            ScannedFile::Unreadable { path, attributes, error }
                if !deduplication_keys.contains(&build_deduplication_key(&path, &attributes)) =>
            {
                let sibling_keys =
                    series_by_directory.get(&get_directory(&path)).filter(|keys| keys.len() == 1);
                // The file may be truncated between the Series Instance UID and the Series Number.
                let declared_key = attributes
                    .parse_usize(tags::SERIES_NUMBER)
                    .map(|_| build_series_key(&attributes));
                match declared_key.or_else(|| sibling_keys?.iter().next().cloned()) {
                    Some(series_key) => {
                        groups.entry(series_key).or_default().read_error =
                            Some((path, Arc::new(error)));
                    }
                    None => log::warn!("skipped {}", error.with_path(&path)),
                }
            }
            _ => {}
        }
    }
    Ok(groups)
}

/// Formats `index` in bijective base 26: `a` to `z`, then `aa`.
fn format_alphabetic_suffix(index: usize) -> String {
    let prefix = if index < 26 { String::new() } else { format_alphabetic_suffix(index / 26 - 1) };
    format!("{prefix}{}", char::from(b'a' + (index % 26) as u8))
}

/// Lists the files under `directory` in name order, except hidden files and directories.
fn list_files_recursively(directory: &Path) -> FileResult<Vec<PathBuf>> {
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut paths = Vec::new();
    for (index, entry) in WalkDir::new(directory)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_visible)
        .enumerate()
    {
        ensure!(index <= MAX_FILES, DicomError::TooManyFiles { limit: MAX_FILES });
        match entry {
            Ok(entry) => paths.extend(entry.file_type().is_file().then(|| entry.into_path())),
            Err(error) if error.depth() == 0 => return Err(std::io::Error::from(error).into()),
            Err(error) => log::warn!("skipped a directory entry: {error}"),
        }
    }
    Ok(paths)
}

/// Parses the attributes of the file at `path`. A file that is not a DICOM image is ignored, unless
/// `is_explicit_input` is true because the user specified the file itself and not its directory.
fn scan_file(path: PathBuf, is_explicit_input: bool) -> ScannedFile {
    let mut dataset = DicomDataset::default();
    let read_result = dataset.read_file(&path);
    let attributes = &dataset.shared_attributes;
    let sop_class_uid = attributes.get_text(tags::MEDIA_STORAGE_SOP_CLASS_UID);
    // A file that is truncated before its SOP class and modality could be an image.
    let is_unidentified =
        sop_class_uid.is_empty() && attributes.get_text(tags::MODALITY).is_empty();
    let needs_pixel_data =
        is_image_sop_class(sop_class_uid) || is_unidentified && dataset.has_dicm_prefix;
    let is_empty_slice = !matches!(read_result, Ok(true)) && is_empty_slice_file(&path);
    let may_be_image = needs_pixel_data
        || is_empty_slice
        || attributes.parse_usize(tags::ROWS).is_some() && !is_data_sop_class(sop_class_uid);
    let error = match read_result {
        Ok(true) if dataset.pixel_element.is_some() => {
            match DicomInstance::new(path.clone(), &mut dataset) {
                Ok(instance) => return ScannedFile::Image(instance.into()),
                Err(error) => error,
            }
        }
        _ if is_empty_slice => FileError::Truncated,
        Ok(true) if needs_pixel_data => FileError::Truncated,
        Ok(true) => DicomError::NoPixelData.into(),
        Ok(false) if ImageFormat::from_path(&path) == Some(ImageFormat::Dicom) => {
            FileError::Malformed("no DICOM header".into())
        }
        Ok(false) if !is_explicit_input => return ScannedFile::Ignored,
        Ok(false) => DicomError::UnknownFormat.into(),
        Err(error) => error,
    };
    if is_explicit_input || may_be_image {
        return ScannedFile::Unreadable { path, attributes: dataset.shared_attributes, error };
    }
    if is_unidentified {
        log::warn!("skipped {}", error.with_path(&path));
    }
    ScannedFile::Ignored
}

/// Returns true for the common SOP classes that require pixel data: radiography, CT, MR,
/// ultrasound, secondary capture, nuclear medicine and PET.
fn is_image_sop_class(sop_class_uid: &str) -> bool {
    const SOP_CLASS_SUFFIXES: [&str; 13] =
        ["1", "1.1", "1.2", "2", "2.1", "3.1", "4", "4.1", "6.1", "7", "20", "128", "130"];
    sop_class_uid
        .strip_prefix("1.2.840.10008.5.1.4.1.1.")
        .is_some_and(|suffix| SOP_CLASS_SUFFIXES.contains(&suffix))
}

/// Returns true for the SOP classes that have rows and columns but no pixels: raw data, spectroscopy,
/// presentation states, and those of Philips.
fn is_data_sop_class(sop_class_uid: &str) -> bool {
    sop_class_uid.starts_with("1.3.46.670589.11.0.0.12.")
        || sop_class_uid
            .strip_prefix("1.2.840.10008.5.1.4.1.1.")
            .is_some_and(|suffix| ["66", "4.2", "11.1"].contains(&suffix))
}

/// Returns true if the file at `path` has 0 bytes and a name like a slice's, as after a failed copy.
fn is_empty_slice_file(path: &Path) -> bool {
    let has_digit = |text: &OsStr| text.as_encoded_bytes().iter().any(u8::is_ascii_digit);
    (ImageFormat::from_path(path) == Some(ImageFormat::Dicom)
        || path.extension().or(path.file_name()).is_some_and(has_digit))
        && path.metadata().is_ok_and(|metadata| metadata.len() == 0)
}

/// Moves the trace images that a scanner appended to `stack` into a stack of their own.
fn split_off_trace_images(stack: Vec<DicomSlice>) -> [Vec<DicomSlice>; 2] {
    if !stack.iter().any(|slice| DiffusionWeighting::from_slice(slice).is_directional()) {
        return [stack, Vec::new()];
    }
    let (mut traces, others): (Vec<_>, _) =
        stack.into_iter().partition(|slice| DiffusionWeighting::from_slice(slice).is_isotropic());
    traces.iter_mut().for_each(|slice| slice.contrast = "trace");
    [others, traces]
}

fn build_series_key(attributes: &DicomAttributes) -> SeriesKey {
    let series_number = attributes.parse_usize(tags::SERIES_NUMBER).unwrap_or(0);
    (series_number, attributes.get_text(tags::SERIES_INSTANCE_UID).to_owned())
}

/// Builds a key that is equal for copies of one file. The SOP Instance UID alone is insufficient,
/// because some anonymisers give all files the same UID. Without a UID, the key includes `path`.
fn build_deduplication_key(path: &Path, attributes: &DicomAttributes) -> Vec<Vec<u8>> {
    let key_tags = [
        tags::SOP_INSTANCE_UID,
        tags::SERIES_INSTANCE_UID,
        tags::SERIES_NUMBER,
        tags::INSTANCE_NUMBER,
        tags::IMAGE_POSITION_PATIENT,
        tags::ACQUISITION_TIME,
        tags::IMAGE_TYPE,
        tags::ECHO_TIME,
        tags::TRIGGER_TIME,
        tags::TEMPORAL_POSITION_IDENTIFIER,
        tags::FRAME_REFERENCE_TIME,
        tags::SLICE_LOCATION,
        GE_COMPLEX_COMPONENT,
    ];
    let mut key = key_tags.map(|tag| attributes.get_bytes(tag).to_vec()).to_vec();
    if key[0].is_empty() {
        key.push(path.as_os_str().as_encoded_bytes().to_vec());
    }
    key
}

impl SeriesGroup {
    /// Appends `slice` to the last matching stack, or starts a new stack.
    fn insert_slice(&mut self, slice: DicomSlice) -> Result<(), DicomError> {
        match self.stacks.iter().rposition(|stack| is_same_stack(&stack[0], &slice)) {
            Some(index) => self.stacks[index].push(slice),
            None if self.stacks.len() < MAX_STACKS_PER_SERIES => self.stacks.push(vec![slice]),
            None => return Err(DicomError::TooManyStacks { limit: MAX_STACKS_PER_SERIES }),
        }
        Ok(())
    }

    /// Returns one unnamed entry per stack, largest first. A series with only unreadable files gets
    /// one entry, so that its error is reported.
    fn into_entries(self) -> impl Iterator<Item = SeriesEntry> {
        let Self { stacks, read_error, modality } = self;
        let mut stacks: Vec<_> = stacks
            .into_iter()
            .flat_map(split_off_trace_images)
            .filter(|stack| !stack.is_empty())
            .collect();
        stacks.sort_by_key(|stack| (Reverse(stack.len()), stack[0].contrast));
        if read_error.is_some() && stacks.is_empty() {
            stacks.push(Vec::new());
        }
        stacks.into_iter().map(move |slices| {
            let mut files: Vec<PathBuf> =
                slices.iter().map(|slice| slice.instance.path.clone()).collect();
            files.dedup();
            let summary = format_stack_summary(modality, &slices);
            let read_error = read_error.clone();
            let opener = Box::new(move |options: &ReadOptions| match &read_error {
                Some((path, cause)) => {
                    let error = FileError::Dicom(DicomError::UnreadableFile(cause.clone()));
                    Err(error.with_path(path).into())
                }
                None => series::open_series(slices.clone(), options.allows_uneven_spacing),
            });
            SeriesEntry { name: String::new(), summary, files, opener }
        })
    }
}

/// Formats a one-line summary of `slices`, such as `MR phase, 30 images of 256x256`.
fn format_stack_summary(modality: &str, slices: &[DicomSlice]) -> String {
    let Some(first_slice) = slices.first() else { return "unreadable".into() };
    let [width, height] = first_slice.instance.slice_size();
    let noun = if first_slice.instance.mosaic.is_some() { "mosaic" } else { "image" };
    let plural_suffix = if slices.len() == 1 { "" } else { "s" };
    let label = format!("{modality} {}", first_slice.contrast);
    format!("{}, {} {noun}{plural_suffix} of {width}x{height}", label.trim_end(), slices.len())
}

/// Returns true if `a` and `b` have the same orientation, size, pixel spacing, contrast and Stack
/// ID.
fn is_same_stack(a: &DicomSlice, b: &DicomSlice) -> bool {
    let (instance_a, instance_b) = (&a.instance, &b.instance);
    let has_same_orientation = match (a.direction_cosines, b.direction_cosines) {
        // Prospective motion correction rotates each mosaic volume slightly.
        (Some(cosines_a), Some(cosines_b)) => {
            instance_a.mosaic.is_some()
                || (0..2).all(|axis| {
                    cosines_a[axis].abs_diff_eq(cosines_b[axis], DIRECTION_COSINE_TOLERANCE)
                })
        }
        (None, None) => {
            instance_a.frame_count == 1 && instance_b.frame_count == 1
                || Arc::ptr_eq(instance_a, instance_b)
        }
        _ => false,
    };
    let has_same_pixel_spacing = match (a.parse_pixel_spacing(), b.parse_pixel_spacing()) {
        (Some(spacing_a), Some(spacing_b)) => {
            (0..2).all(|axis| (spacing_a[axis] / spacing_b[axis] - 1.0).abs() < 1e-3)
        }
        (spacing_a, spacing_b) => spacing_a == spacing_b,
    };
    has_same_orientation
        && instance_a.pixel_data.dimensions == instance_b.pixel_data.dimensions
        && instance_a.mosaic.map(|mosaic| mosaic.slice_count)
            == instance_b.mosaic.map(|mosaic| mosaic.slice_count)
        && a.position.is_some() == b.position.is_some()
        && (a.contrast, a.get_text(tags::STACK_ID)) == (b.contrast, b.get_text(tags::STACK_ID))
        && has_same_pixel_spacing
}
