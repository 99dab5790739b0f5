//! Reads DICOM images from a file or a directory tree.
//!
//! Only the attributes listed in `attributes` are retained, and headers and messages contain only
//! their numeric values and fixed keywords. No output can therefore identify a patient.

mod attributes;
mod bids;
mod dataset;
mod diffusion;
mod instance;
mod mosaic;
mod pixels;
mod series;
mod slices;
mod stack;
mod study;
mod timing;
mod value_transform;
mod vendor;
mod volumes;

use crate::header::FormatMetadata;

pub(crate) use self::study::list_dicom_series;

/// The technical description of a DICOM series, which cannot identify a patient.
#[derive(Debug)]
struct DicomSummary {
    modality: &'static str,
    file_count: usize,
    sidecars: Vec<(&'static str, String)>,
}

impl FormatMetadata for DicomSummary {
    fn format_name(&self) -> String {
        let plural_suffix = if self.file_count == 1 { "" } else { "s" };
        format!("DICOM, {}, {} file{plural_suffix}", self.modality, self.file_count)
    }

    fn get_bids_sidecars(&self) -> &[(&'static str, String)] {
        &self.sidecars
    }
}
