//! HTML reports that overlay objects or activations on their image. They omit file names, which may
//! identify a patient.

use maud::{Html, html};
use pgdl_core::format_significant_digits;

use super::coordinates::CoordinateSystem;
use super::{ResultTable, Segmentation};
use crate::inference::find_stack_axis;
use crate::report::{
    ColorScale, RgbImage, ScalarPlane, SliceView, render_document, render_table, render_text,
};
use crate::{Grid, Image};

/// The maximum width and height of a figure, in pixels.
const MAX_FIGURE_SIZE: usize = 2048;
/// The maximum number of positions in a volume through which slices are shown.
const MAX_VIEW_COUNT: usize = 8;
pub(super) const MAX_FRAME_COUNT: usize = 4;
const MAX_ROW_COUNT: usize = 500;

/// The annotation of one object.
struct OverlayMarker {
    label: usize,
    voxel_position: [f64; 3],
    /// In world units. The marker is drawn on every slice within this distance.
    radius: f64,
}

impl Segmentation {
    /// Renders an HTML report with the object contours over `image`, and the table of objects.
    pub fn to_html(&self, image: &Image) -> String {
        let coordinate_system = CoordinateSystem::from_image(image);
        let merged = image.average_channels().expect("the mean of the channels is a valid image");
        let frames = merged.frames().zip(self.labels.frames()).enumerate().take(MAX_FRAME_COUNT);
        let figures = frames.map(|(frame_index, (values, labels))| {
            let objects = self.objects.iter().filter(|object| object.frame == frame_index);
            let markers: Vec<_> = objects
                .map(|object| OverlayMarker {
                    label: object.label,
                    voxel_position: coordinate_system.map_world_to_voxel(object.centre),
                    radius: object.radius,
                })
                .collect();
            render_slice_views(values, image.grid(), image.spacing(), Some(labels), &markers)
        });
        let summary = format!(
            "Object count: {}. The contours are the boundaries of the label image.",
            self.objects.len()
        );
        let table = ResultTable::from_objects(&self.objects);
        render_report("Segmentation", &summary, image, figures, &table, false)
    }
}

/// Renders a report from one entry of `figures` per frame, and `table`. `has_row_numbers` prepends
/// a column that counts the rows from 1.
pub(super) fn render_report(
    title: &str,
    summary: &str,
    image: &Image,
    figures: impl Iterator<Item = Html>,
    table: &ResultTable,
    has_row_numbers: bool,
) -> String {
    let render_cell = |cell: &String| match cell.parse() {
        Ok(value) if cell.contains('.') && !cell.contains('e') => {
            render_text(format_significant_digits(value))
        }
        _ => render_text(cell),
    };
    let rows = (1..).zip(&table.rows).take(MAX_ROW_COUNT).map(|(row_number, row)| {
        let number_cell = has_row_numbers.then(|| render_text(row_number));
        number_cell.into_iter().chain(row.iter().map(render_cell)).collect()
    });
    let table_names = table.column_names.iter().map(String::as_str);
    let column_names: Vec<&str> =
        has_row_numbers.then_some("number").into_iter().chain(table_names).collect();
    let frame_count = image.frames().len();
    let body = html! {
        p {
            (summary)
            @if frame_count > MAX_FRAME_COUNT { " The figures show " (MAX_FRAME_COUNT) " of " (frame_count) " frames." }
        }
        @for (frame_index, figure) in figures.enumerate() {
            @if frame_count > 1 { h2 { "Frame " (frame_index) } }
            (figure)
        }
        h2 { "Table" }
        (render_table(&column_names, rows))
        @if table.rows.len() > MAX_ROW_COUNT {
            p { "The table shows the first " (MAX_ROW_COUNT) " of " (table.rows.len()) " rows." }
        }
    };
    render_document(title, body)
}

/// Renders slices of `values` through the first `markers`: three orthogonal slices per marker for a
/// volume, or each marked slice once for a plane or a stack.
fn render_slice_views(
    values: &[f32],
    grid: Grid,
    spacing: [f64; 3],
    labels: Option<&[f32]>,
    markers: &[OverlayMarker],
) -> Html {
    let mut sorted_samples: Vec<f32> = values
        .iter()
        .copied()
        .step_by(values.len() >> 18 | 1)
        .filter(|value| value.is_finite())
        .collect();
    sorted_samples.sort_unstable_by(f32::total_cmp);
    let get_quantile = |fraction: f64| {
        sorted_samples
            .get((fraction * sorted_samples.len() as f64) as usize)
            .copied()
            .unwrap_or(0.0)
    };
    let color_scale = ColorScale::new_grayscale(get_quantile(0.001), get_quantile(0.999));
    let normal_axes = find_stack_axis(grid).map_or(vec![2, 1, 0], |axis| vec![axis]);
    let max_indices = grid.sizes().map(|size| size - 1);
    let grid_center = max_indices.map(|index| index / 2);
    let mut view_centers: Vec<[usize; 3]> = markers
        .iter()
        .map(|marker| {
            [0, 1, 2]
                .map(|axis| (marker.voxel_position[axis].round() as usize).min(max_indices[axis]))
        })
        .collect();
    if let [normal_axis] = normal_axes[..] {
        for center in &mut view_centers {
            *center = [0, 1, 2]
                .map(|axis| if axis == normal_axis { center[axis] } else { grid_center[axis] });
        }
        view_centers.sort_unstable();
        view_centers.dedup();
    }
    view_centers.resize(view_centers.len().clamp(1, MAX_VIEW_COUNT), grid_center);
    let is_vertically_flipped = normal_axes.len() > 1;
    html! {
        @for center_voxel in view_centers {
            .views {
                @for &normal_axis in &normal_axes {
                    @let view = SliceView { grid, normal_axis, center_voxel, max_extent: MAX_FIGURE_SIZE, is_vertically_flipped };
                    figure {
                        (render_overlay(&view, values, color_scale, spacing, labels, markers))
                        figcaption { (view.format_heading()) }
                    }
                }
            }
        }
    }
}

/// Renders one slice of `values` as SVG, with the contours of `labels` and the nearby `markers`.
fn render_overlay(
    view: &SliceView,
    values: &[f32],
    color_scale: ColorScale,
    spacing: [f64; 3],
    labels: Option<&[f32]>,
    markers: &[OverlayMarker],
) -> Html {
    let bitmap = RgbImage::from_plane(&view.extract_plane(values), color_scale);
    let aspect_ratio = view.compute_pixel_aspect_ratio(spacing).clamp(0.05, 20.0);
    let (width, height) = (bitmap.width as f64, bitmap.height as f64 * aspect_ratio);
    let normal_axis = view.normal_axis;
    let is_visible = |marker: &&OverlayMarker| {
        (marker.voxel_position[normal_axis] - view.center_voxel[normal_axis] as f64).abs()
            <= f64::max(0.5, marker.radius / spacing[normal_axis])
    };
    let font_size = width.max(height) / if view.is_vertically_flipped { 24.0 } else { 70.0 };
    html! {
        svg .overlay viewBox={ "0 0 " (width) " " (height) } font-size=(font_size) {
            image width=(width) height=(height) preserveAspectRatio="none" href=(bitmap.to_data_uri()) {}
            @if let Some(labels) = labels {
                path d=(build_label_boundary_path(&view.extract_plane(labels))) transform={ "scale(1 " (aspect_ratio) ")" } {}
            }
            @for marker in markers.iter().filter(is_visible).take(MAX_ROW_COUNT) {
                @let [x, y] = view.convert_to_pixel_coordinates(marker.voxel_position);
                text x=(x) y=(y * aspect_ratio) { (marker.label) }
            }
        }
    }
}

/// Builds an SVG path along every pixel edge between two different `labels`.
fn build_label_boundary_path(labels: &ScalarPlane) -> String {
    let ScalarPlane { width, height, values } = labels;
    let mut path = String::new();
    for (x, y) in (0..*height).flat_map(|y| (0..*width).map(move |x| (x, y))) {
        let is_boundary = |stride: usize| values[y * width + x] != values[y * width + x - stride];
        path.extend((x > 0 && is_boundary(1)).then(|| format!("M{x} {y}v1")));
        path.extend((y > 0 && is_boundary(*width)).then(|| format!("M{x} {y}h1")));
    }
    path
}
