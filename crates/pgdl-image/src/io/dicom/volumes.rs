//! Checks that the sorted slices of each volume belong together.

use dicom_dictionary_std::tags;
use pgdl_core::ensure;

use super::diffusion::DiffusionWeighting;
use super::slices::DicomSlice;
use super::vendor::{self, Vendor};
use crate::error::DicomError;

/// Validates `slices`, which are consecutive volumes of `depth` slices.
pub fn validate_volumes(slices: &[DicomSlice], depth: usize) -> Result<(), DicomError> {
    if slices.len() == depth {
        return Ok(());
    }
    for (volume_number, volume) in (1..).zip(slices.chunks(depth)) {
        let (first, weighting) = (&volume[0], DiffusionWeighting::from_slice(&volume[0]));
        let find_difference = |slice: &DicomSlice| {
            let is_equal = |tag| slice.get_text(tag) == first.get_text(tag);
            let is_philips = slice.instance.vendor == Some(Vendor::Philips);
            let echo_times = slice.parse_echo_time().zip(first.parse_echo_time());
            let differences = [
                ("echo time", echo_times.is_some_and(|(a, b)| (a - b).abs() > 0.05 * a)),
                (
                    "diffusion weighting",
                    !weighting.is_close_to(DiffusionWeighting::from_slice(slice)),
                ),
                ("spin label", is_philips && !is_equal(vendor::PHILIPS_LABEL_TYPE)),
                ("phase number", is_philips && !is_equal(vendor::PHILIPS_PHASE_NUMBER)),
            ];
            differences.into_iter().find(|&(_, is_different)| is_different)
        };
        if let Some((property, _)) = volume.iter().find_map(find_difference) {
            return Err(DicomError::MixedVolume { volume_number, property });
        }
    }
    // Philips may number its files at random. A number that decides the order must follow a pattern.
    let parse_number =
        |slice: &DicomSlice| slice.parse_number(tags::INSTANCE_NUMBER).unwrap_or(0.0);
    for (volume_number, (volume, next)) in
        (1..).zip(slices.chunks(depth).zip(slices.chunks(depth).skip(1)))
    {
        let mut steps = volume.iter().zip(next).map(|(a, b)| parse_number(b) - parse_number(a));
        let first_step = steps.next();
        ensure!(
            volume[0].instance.vendor != Some(Vendor::Philips)
                || !volume[0].build_sort_key().has_same_acquisition(&next[0].build_sort_key())
                || steps.all(|step| Some(step) == first_step),
            DicomError::AmbiguousVolumes { volume_number }
        );
    }
    Ok(())
}
