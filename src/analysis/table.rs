//! Tables of segmented objects and detected activations, for TSV files and HTML reports.

use super::SegmentedObject;

const OBJECT_COLUMN_NAMES: &[&str] = &[
    "label",
    "frame",
    "voxels",
    "x",
    "y",
    "z",
    "size",
    "radius",
    "mean",
    "contrast",
    "shape",
    "field",
    "confidence",
    "cut",
];

/// A table of results. Each cell is a number, a keyword, or empty if its value does not apply.
pub struct ResultTable {
    /// The name of each column.
    pub column_names: Vec<String>,
    /// The rows, each with one cell per column.
    pub rows: Vec<Vec<String>>,
}

impl ResultTable {
    /// Builds a table with one row per object from [`segment`](fn@super::segment).
    pub fn from_objects(objects: &[SegmentedObject]) -> Self {
        let rows = objects.iter().map(format_object_row).collect();
        let channel_count = objects.first().map_or(0, |object| object.channels.len());
        let channel_names = (0..channel_count)
            .flat_map(|index| ["mean", "contrast"].map(|name| format!("{name}_{index}")));
        let column_names = OBJECT_COLUMN_NAMES.iter().map(ToString::to_string).chain(channel_names);
        Self { column_names: column_names.collect(), rows }
    }

    /// Formats the table as tab-separated values, with a header line and no trailing newline.
    pub fn to_tsv(&self) -> String {
        let lines = self.rows.iter().map(|row| row.join("\t"));
        [self.column_names.join("\t")].into_iter().chain(lines).collect::<Vec<_>>().join("\n")
    }
}

/// Formats `object` in the order of [`OBJECT_COLUMN_NAMES`], followed by its channels.
fn format_object_row(object: &SegmentedObject) -> Vec<String> {
    let integer_cells = [object.label, object.frame, object.voxels].map(|value| value.to_string());
    let measurements = object.centre.into_iter().chain([object.size, object.radius, object.mean]);
    let classification_cells = [
        format_lowercase(object.shape),
        format_lowercase(object.field),
        format!("{:.3}", object.confidence),
        format_lowercase(object.is_cut),
    ];
    let channel_values =
        object.channels.iter().flat_map(|channel| [Some(channel.mean), channel.contrast]);
    integer_cells
        .into_iter()
        .chain(measurements.map(format_number))
        .chain([object.contrast.map(format_number).unwrap_or_default()])
        .chain(classification_cells)
        .chain(channel_values.map(|value| value.map(format_number).unwrap_or_default()))
        .collect()
}

/// Formats `value` to seven significant digits, the precision of `f32` samples.
pub(super) fn format_number(value: f64) -> String {
    // Adding 0 turns -0 into 0.
    (format!("{value:.6e}").parse().unwrap_or(value) + 0.0).to_string()
}

fn format_lowercase(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}
