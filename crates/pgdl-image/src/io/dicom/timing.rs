//! The echo and time axes of a series, and its time step.

use dicom_dictionary_std::tags;

use super::slices::DicomSlice;
use crate::io::geometry::sanitize_spacing;

/// Time steps within this fraction of their mean are considered uniform.
const MAX_RELATIVE_JITTER: f64 = 0.05;
/// A shorter repetition time is the interval between k-space lines, not between volumes.
const MIN_VOLUME_REPETITION_SECONDS: f64 = 0.05;
const SECONDS_PER_DAY: f64 = 86_400.0;

pub struct SeriesTiming {
    /// 1 unless every echo has several time points. Otherwise echoes count as time points.
    pub echo_count: usize,
    pub time_point_count: usize,
    /// `None` if the time step is unknown or not uniform.
    pub time_step_seconds: Option<f64>,
}

impl SeriesTiming {
    /// Derives the timing from `slices`: one slice per volume, sorted by echo and then by time.
    pub fn from_slices(slices: &[&DicomSlice]) -> Self {
        let echoes: Vec<_> =
            slices.chunk_by(|a, b| a.parse_echo_time() == b.parse_echo_time()).collect();
        match echoes[0].len() {
            time_point_count @ 2.. if echoes.iter().all(|echo| echo.len() == time_point_count) => {
                Self {
                    echo_count: echoes.len(),
                    time_point_count,
                    time_step_seconds: estimate_time_step(echoes[0]),
                }
            }
            _ => Self { echo_count: 1, time_point_count: slices.len(), time_step_seconds: None },
        }
    }
}

/// Estimates the seconds between consecutive `slices`. Returns `None` if a time point is missing,
/// or if the step is unknown or not uniform.
fn estimate_time_step(slices: &[&DicomSlice]) -> Option<f64> {
    // Returns `None` unless every slice has the value and it is strictly increasing.
    let compute_steps = |parse_value: &dyn Fn(&DicomSlice) -> Option<f64>| -> Option<Vec<f64>> {
        let compute_step = |pair: &[&DicomSlice]| {
            Some(parse_value(pair[1])? - parse_value(pair[0])?).filter(|&step| step > 0.0)
        };
        slices.windows(2).map(compute_step).collect()
    };
    let index_steps = compute_steps(&DicomSlice::parse_time_index)
        .or_else(|| compute_steps(&|slice| slice.parse_number(tags::ACQUISITION_NUMBER)));
    if let Some(index_steps) = index_steps.filter(|steps| steps.contains(&1.0))
        && let Some(gap_index) = index_steps.iter().position(|&step| step > 1.0)
    {
        log::warn!(
            "a time point is missing after time point {}, so no time step is recorded",
            gap_index + 1
        );
        return None;
    }
    // These attributes are in milliseconds.
    let parse_seconds = |slice: &DicomSlice, tag| Some(slice.parse_number(tag)? / 1e3);
    let compute_tag_steps = |tag| compute_steps(&|slice| parse_seconds(slice, tag));
    let compute_elapsed_seconds = |slice: &DicomSlice| {
        let difference = slice.parse_acquisition_time()? - slices[0].parse_acquisition_time()?;
        Some(difference.rem_euclid(SECONDS_PER_DAY))
    };
    let repetition_time = slices[0]
        .parse_repetition_time()
        .map(|milliseconds| milliseconds / 1e3)
        .filter(|&seconds| seconds >= MIN_VOLUME_REPETITION_SECONDS);
    // The timestamps omit a group delay.
    if slices[0].parse_group_delay().is_some() {
        return repetition_time;
    }
    let time_steps = compute_tag_steps(tags::FRAME_REFERENCE_TIME)
        .or_else(|| compute_tag_steps(tags::NOMINAL_CARDIAC_TRIGGER_DELAY_TIME))
        .or_else(|| compute_steps(&compute_elapsed_seconds))
        .or_else(|| compute_tag_steps(tags::TRIGGER_TIME));
    let Some(time_steps) = time_steps else {
        return sanitize_spacing(parse_seconds(slices[0], tags::FRAME_TIME).or(repetition_time)?);
    };
    let mean_step = time_steps.iter().sum::<f64>() / time_steps.len() as f64;
    let is_near_mean = |step: &f64| (step - mean_step).abs() < MAX_RELATIVE_JITTER * mean_step;
    // Timestamps have jitter, so the repetition time is more accurate if it matches the mean step.
    time_steps
        .iter()
        .all(is_near_mean)
        .then(|| repetition_time.filter(is_near_mean).unwrap_or(mean_step))
}
