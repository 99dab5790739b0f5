//! The table of detections.

use super::{Detection, FrameDetections};
use crate::analysis::table::{ResultTable, format_number};

/// The columns for a statistical map. An image has the first [`IMAGE_COLUMN_COUNT`].
const COLUMN_NAMES: &[&str] = &[
    "x",
    "y",
    "z",
    "amplitude",
    "width",
    "x_error",
    "y_error",
    "z_error",
    "amplitude_error",
    "width_error",
    "elongation",
    "chi_square",
    "model",
    "score",
    "volume",
    "mass_x",
    "mass_y",
    "mass_z",
    "frame",
    "cluster",
    "peak",
    "cluster_voxels",
    "cluster_size",
    "peak_p",
    "cluster_p",
    "fit_x",
    "fit_y",
    "fit_z",
    "fit_amplitude",
];
const IMAGE_COLUMN_COUNT: usize = 19;

impl ResultTable {
    /// Builds a table with one row per detection from [`locate`](fn@super::locate), in frame order.
    pub fn from_activations(frames: &[FrameDetections]) -> Self {
        let is_map = frames.iter().any(|frame| frame.map.is_some());
        let column_names = if is_map { COLUMN_NAMES } else { &COLUMN_NAMES[..IMAGE_COLUMN_COUNT] };
        let rows = frames.iter().enumerate().flat_map(|(frame_index, frame)| {
            frame.detections.iter().map(move |detection| {
                let mut row = format_detection_row(detection, frame_index);
                row.resize(column_names.len(), String::new());
                row
            })
        });
        Self {
            column_names: column_names.iter().map(ToString::to_string).collect(),
            rows: rows.collect(),
        }
    }
}

/// Formats `detection` in the order of [`COLUMN_NAMES`], without the empty cells at the end.
fn format_detection_row(detection: &Detection, frame_index: usize) -> Vec<String> {
    let fit_cells = detection.fit.map(|fit| {
        let [x_error, y_error, z_error] = fit.position_error;
        [
            fit.width,
            x_error,
            y_error,
            z_error,
            fit.amplitude_error,
            fit.width_error,
            fit.elongation,
            fit.chi_square,
        ]
        .map(format_number)
    });
    let mut row: Vec<String> =
        detection.position.into_iter().chain([detection.amplitude]).map(format_number).collect();
    row.extend(fit_cells.unwrap_or_default());
    row.push(if detection.fit.is_some() { "gaussian" } else { "not-gaussian" }.into());
    row.extend(
        [detection.score, detection.volume]
            .into_iter()
            .chain(detection.centre_of_mass)
            .map(format_number),
    );
    row.push(frame_index.to_string());
    if let Some(cluster) = detection.cluster {
        row.extend([cluster.id, cluster.peak, cluster.voxels].map(|count| count.to_string()));
        row.extend([format_number(cluster.size), format_p_value(cluster.peak_p)]);
        row.push(cluster.cluster_p.map(format_p_value).unwrap_or_default());
        row.extend(
            detection
                .fit
                .into_iter()
                .flat_map(|fit| fit.position.into_iter().chain([fit.amplitude]))
                .map(format_number),
        );
    }
    row
}

/// Formats `p_value` to three significant digits, in scientific notation below 0.001.
pub fn format_p_value(p_value: f64) -> String {
    let scientific = format!("{p_value:.2e}");
    match scientific.parse::<f64>() {
        Ok(rounded) if rounded >= 1e-3 || rounded == 0.0 => rounded.to_string(),
        _ => scientific,
    }
}
