//! The HTML report of the detections. It omits file names, which may identify a patient.

use glam::DMat4;
use maud::{Html, html};
use pgdl_core::format_significant_digits;
use pgdl_image::statistics::{compute_quantiles, sample_valid_values};

use super::table::format_p_value;
use super::{Detection, FrameDetections};
use crate::Image;
use crate::analysis::ResultTable;
use crate::analysis::coordinates::CoordinateSystem;
use crate::analysis::report::{MAX_FRAME_COUNT, render_report};
use crate::inference::find_stack_axis;
use crate::report::{ColorScale, RgbImage, SliceView, render_table, render_text};

/// The largest side of a figure in voxels: for a plane, and for a slice through a volume.
const MAX_PLANE_EXTENT: usize = 2048;
const MAX_SLICE_EXTENT: usize = 256;
/// The largest number of peaks of a volume that get their own figure.
const MAX_PEAK_FIGURE_COUNT: usize = 100;
/// The largest number of markers in one figure, and of rows in a cluster table.
const MAX_MARKER_COUNT: usize = 500;
/// The radius of the marker of a map's peak, in voxels.
const PEAK_MARKER_RADIUS: f64 = 2.5;

/// Renders an HTML report with the detections of `frames` over `image`, and their table.
pub fn render_activation_report(frames: &[FrameDetections], image: &Image) -> String {
    let mut row_count = 0;
    let figures = image.frames().zip(frames).take(MAX_FRAME_COUNT).map(|(values, frame)| {
        let renderer = FrameRenderer::new(image, values, frame, row_count + 1);
        row_count += frame.detections.len();
        html! {
            p { (frame) "." }
            @if frame.map.is_some() { (renderer.render_cluster_table()) }
            (renderer.render_figures())
        }
    });
    let summary = match frames.iter().any(|frame| frame.map.is_some()) {
        true => {
            "Values beyond the threshold are red if positive and blue if negative. Each circle marks a peak. \
                 The p-values are two-sided, and corrected for the family-wise error."
        }
        false => "Each circle shows the equivalent radius of the region above half maximum.",
    };
    render_report(
        "Activations",
        summary,
        image,
        figures,
        &ResultTable::from_activations(frames),
        true,
    )
}

/// Renders the figures of one frame.
struct FrameRenderer<'a> {
    image: &'a Image,
    values: &'a [f32],
    frame: &'a FrameDetections,
    /// The number of the frame's first row in the table.
    first_row_number: usize,
    coordinates: CoordinateSystem,
    anatomical_affine: Option<DMat4>,
    gray_scale: ColorScale,
}

impl<'a> FrameRenderer<'a> {
    fn new(
        image: &'a Image,
        values: &'a [f32],
        frame: &'a FrameDetections,
        first_row_number: usize,
    ) -> Self {
        let mut sample = sample_valid_values(values);
        sample.retain(|value| value.is_finite());
        let [low, high] = match frame.map {
            Some(_) => [-2.0 * frame.threshold, 2.0 * frame.threshold],
            None => compute_quantiles(&mut sample, [0.001, 0.9999]),
        };
        Self {
            image,
            values,
            frame,
            first_row_number,
            coordinates: CoordinateSystem::from_image(image),
            anatomical_affine: image.header().get_anatomical_affine(),
            gray_scale: ColorScale::new_grayscale(low as f32, high as f32),
        }
    }

    fn iter_numbered_detections(&self) -> impl Iterator<Item = (usize, &'a Detection)> + use<'a> {
        (self.first_row_number..).zip(&self.frame.detections)
    }

    /// Renders the columns that are conventional for a statistical map.
    fn render_cluster_table(&self) -> Html {
        let headings =
            ["Number", "Cluster", "Voxels", "Size", "Cluster p", "Peak", "Peak p", "x", "y", "z"];
        let rows = self.iter_numbered_detections().take(MAX_MARKER_COUNT).filter_map(
            |(number, detection)| {
                let cluster = detection.cluster?;
                let cluster_cells = [
                    cluster.id.to_string(),
                    cluster.voxels.to_string(),
                    format_significant_digits(cluster.size),
                    cluster.cluster_p.map(format_p_value).unwrap_or_default(),
                ];
                let mut row = vec![number.to_string()];
                row.extend(if cluster.peak == 1 { cluster_cells } else { Default::default() });
                row.extend([format!("{:.2}", detection.amplitude), format_p_value(cluster.peak_p)]);
                row.extend(detection.position.map(|coordinate| format!("{coordinate:.1}")));
                Some(row.into_iter().map(render_text).collect())
            },
        );
        render_table(&headings, rows)
    }

    /// Renders each slice of a plane or a thin stack, or three slices through each peak of a
    /// volume.
    fn render_figures(&self) -> Html {
        let grid = self.image.grid();
        let grid_center = grid.sizes().map(|size| (size - 1) / 2);
        if let Some(normal_axis) = find_stack_axis(grid) {
            let view = SliceView {
                grid,
                normal_axis,
                center_voxel: grid_center,
                max_extent: MAX_PLANE_EXTENT,
                is_vertically_flipped: false,
            };
            return html! {
                @for slice_index in 0..grid.sizes()[normal_axis] {
                    @let center_voxel = [0, 1, 2].map(|axis| if axis == normal_axis { slice_index } else { grid_center[axis] });
                    .views { (self.render_slice(&SliceView { center_voxel, ..view })) }
                }
            };
        }
        let render_views = |center_voxel: [usize; 3]| {
            html! {
                .views {
                    @for normal_axis in [2, 1, 0] {
                        (self.render_slice(&SliceView { grid, normal_axis, center_voxel, max_extent: MAX_SLICE_EXTENT, is_vertically_flipped: true }))
                    }
                }
            }
        };
        let detection_count = self.frame.detections.len();
        html! {
            @for (number, detection) in self.iter_numbered_detections().take(MAX_PEAK_FIGURE_COUNT) {
                @let [x, y, z] = detection.position.map(format_significant_digits);
                h3 {
                    (number) ": " (format_significant_digits(detection.amplitude)) " at (" (x) ", " (y) ", " (z) ")"
                    @if let Some(cluster) = detection.cluster { ", in cluster " (cluster.id) }
                }
                (render_views([0, 1, 2].map(|axis| (detection.voxel[axis].round() as usize).min(grid.sizes()[axis] - 1))))
            }
            @if detection_count == 0 { (render_views(grid_center)) }
            @if detection_count > MAX_PEAK_FIGURE_COUNT {
                p { "The figures show the first " (MAX_PEAK_FIGURE_COUNT) " of " (detection_count) " peaks." }
            }
        }
    }

    /// Renders one slice as SVG, with the markers near it and the anatomical directions.
    fn render_slice(&self, view: &SliceView) -> Html {
        let (bitmap, spacing) = (self.render_bitmap(view), self.image.spacing());
        let aspect_ratio = view.compute_pixel_aspect_ratio(spacing).clamp(0.05, 20.0);
        let (width, height) = (bitmap.width as f64, bitmap.height as f64 * aspect_ratio);
        let (normal_axis, pixel_size) =
            (view.normal_axis, spacing[usize::from(view.normal_axis == 0)]);
        let markers = self.iter_numbered_detections().filter_map(|(number, detection)| {
            let radius = match detection.cluster {
                Some(_) => 0.0,
                None => self.coordinates.compute_equivalent_radius(detection.volume),
            };
            let distance =
                (detection.voxel[normal_axis] - view.center_voxel[normal_axis] as f64).abs();
            let [x, y] = view.convert_to_pixel_coordinates(detection.voxel);
            let pixel_radius =
                if detection.cluster.is_some() { PEAK_MARKER_RADIUS } else { radius / pixel_size };
            (distance <= f64::max(0.5, radius / spacing[normal_axis])).then_some((
                number,
                x,
                y * aspect_ratio,
                pixel_radius,
            ))
        });
        let font_size = width.max(height) / if view.is_vertically_flipped { 22.0 } else { 70.0 };
        let margin = 0.8 * font_size;
        let label_positions = [
            [margin, height / 2.0],
            [width - margin, height / 2.0],
            [width / 2.0, margin],
            [width / 2.0, height - margin],
        ];
        let edge_labels =
            self.anatomical_affine.into_iter().flat_map(|affine| view.format_edge_labels(affine));
        html! {
            figure {
                svg .overlay viewBox={ "0 0 " (width) " " (height) } font-size=(font_size) {
                    image width=(width) height=(height) preserveAspectRatio="none" href=(bitmap.to_data_uri()) {}
                    @for (number, x, y, radius) in markers.take(MAX_MARKER_COUNT) {
                        circle cx=(x) cy=(y) r=(radius) {}
                        text x=(x + radius) y=(y - radius) { (number) }
                    }
                    @for (label, [x, y]) in edge_labels.zip(label_positions) {
                        text x=(x) y=(y) text-anchor="middle" dominant-baseline="central" { (label) }
                    }
                }
                figcaption { @if view.grid.sizes()[normal_axis] > 1 { "Slice " (view.format_heading()) } }
            }
        }
    }

    /// Renders the values in gray. In a map, zeros are black, and values beyond the threshold are
    /// colored.
    fn render_bitmap(&self, view: &SliceView) -> RgbImage {
        let plane = view.extract_plane(self.values);
        if self.frame.map.is_none() {
            return RgbImage::from_plane(&plane, self.gray_scale);
        }
        let threshold = self.frame.threshold as f32;
        let compute_color = |&value: &f32| {
            let green = (200.0 * (value.abs() / threshold - 1.0).min(1.0)) as u8;
            match value {
                _ if !value.is_normal() => [0; 3],
                _ if value > threshold => [255, green, 0],
                _ if value < -threshold => [0, 55 + green, 255],
                _ => self.gray_scale.map_to_color(value),
            }
        };
        RgbImage::new(plane.width, plane.height, plane.values.iter().map(compute_color).collect())
    }
}
