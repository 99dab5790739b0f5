//! Figures that show several maps of one frame on orthogonal slices through one voxel.

use glam::DMat4;
use maud::{Html, html};
use pgdl_image::statistics::compute_quantiles;

use super::{ColorScale, FigureRow, ImageAnnotations, RgbImage, SliceView, render_figure};
use crate::Grid;
use crate::inference::find_stack_axis;
use crate::io::Header;

/// The maximum side length of a view, in voxels. Larger slices are cropped, because downsampling
/// would hide the noise.
const MAX_VIEW_SIZE: usize = 640;
/// The side length, in voxels, of the crop around a marked voxel when there is only one view.
const DETAIL_VIEW_SIZE: usize = 128;

/// Three orthogonal slices of a volume, or one slice of a 2D image or stack.
#[derive(Clone)]
pub struct OrthogonalViews {
    views: Vec<SliceView>,
    spacing: [f64; 3],
    /// The linear indices of the voxels from which the colour scales are computed.
    sample_indices: Vec<usize>,
    /// The affine from voxel to RAS coordinates, if the edges are labelled.
    orientation: Option<DMat4>,
    has_marker: bool,
}

impl OrthogonalViews {
    /// Creates views through the centroid of the voxels whose linear index satisfies `is_included`.
    pub fn new(grid: Grid, spacing: [f64; 3], is_included: impl Fn(usize) -> bool) -> Self {
        let sample_indices: Vec<usize> = (0..grid.voxel_count())
            .step_by(grid.voxel_count() >> 18 | 1)
            .filter(|&index| is_included(index))
            .collect();
        let center_voxel = [0, 1, 2].map(|axis| {
            let coordinate_sum: usize =
                sample_indices.iter().map(|&index| grid.unravel_index(index)[axis]).sum();
            coordinate_sum.checked_div(sample_indices.len()).unwrap_or(grid.sizes()[axis] / 2)
        });
        let normal_axes = find_stack_axis(grid).map_or(vec![2, 1, 0], |axis| vec![axis]);
        let is_vertically_flipped = normal_axes.len() > 1;
        let create_view = |normal_axis| SliceView {
            grid,
            normal_axis,
            center_voxel,
            max_extent: MAX_VIEW_SIZE,
            is_vertically_flipped,
        };
        let views = normal_axes.into_iter().map(create_view).collect();
        Self { views, spacing, sample_indices, orientation: None, has_marker: false }
    }

    /// Labels the edges with anatomical directions, if `header` specifies an orientation.
    pub fn with_orientation(self, header: &Header) -> Self {
        Self { orientation: header.get_anatomical_affine(), ..self }
    }

    /// Returns views through `voxel`, with a marker on it. A single view is cropped around it.
    pub fn center_on_voxel(&self, voxel: [usize; 3]) -> Self {
        let max_extent = if self.views.len() == 1 { DETAIL_VIEW_SIZE } else { MAX_VIEW_SIZE };
        let views =
            self.views.iter().map(|view| SliceView { center_voxel: voxel, max_extent, ..*view });
        Self { views: views.collect(), has_marker: true, ..self.clone() }
    }

    /// Yields the finite `values` at the sampled voxels.
    fn iter_finite_samples(&self, values: &[f32]) -> impl Iterator<Item = f32> {
        self.sample_indices.iter().map(|&index| values[index]).filter(|value| value.is_finite())
    }

    /// Computes a grey scale from the 0.5th to the 99.5th percentile of `values`.
    pub fn compute_gray_scale(&self, values: &[f32]) -> ColorScale {
        let mut sample: Vec<f32> = self.iter_finite_samples(values).collect();
        let [low, high] = compute_quantiles(&mut sample, [0.005, 0.995]);
        ColorScale::new_grayscale(low as f32, high as f32)
    }

    /// Computes the 99th percentile of the absolute `values`.
    pub fn compute_magnitude_limit(&self, values: &[f32]) -> f32 {
        let mut magnitudes: Vec<f32> = self.iter_finite_samples(values).map(f32::abs).collect();
        compute_quantiles(&mut magnitudes, [0.99])[0] as f32
    }

    /// Renders a figure with one column per view. Each of `rows` is a map's name, scale and values.
    pub fn render_figure(
        &self,
        rows: &[(&'static str, ColorScale, &[f32])],
        caption: &str,
    ) -> Html {
        let render_row = |&(name, scale, values): &(_, _, &[f32])| {
            let render_view = |view: &SliceView| RgbImage {
                pixel_aspect_ratio: view.compute_pixel_aspect_ratio(self.spacing),
                annotations: ImageAnnotations {
                    edge_labels: self.orientation.map(|affine| view.format_edge_labels(affine)),
                    marker_position: self.has_marker.then(|| {
                        view.convert_to_pixel_coordinates(
                            view.center_voxel.map(|index| index as f64),
                        )
                    }),
                },
                ..RgbImage::from_plane(&view.extract_plane(values), scale)
            };
            FigureRow { name, scale, images: self.views.iter().map(render_view).collect() }
        };
        let (headings, rows): (Vec<_>, Vec<_>) = (
            self.views.iter().map(SliceView::format_heading).collect(),
            rows.iter().map(render_row).collect(),
        );
        let id = if self.has_marker { "detail" } else { "planes" };
        let legend = match self.orientation {
            Some(_) => {
                " Letters give the subject's left and right (L, R), anterior and posterior (A, P), and superior and inferior (S, I)."
            }
            None => "",
        };
        html! { .narrow[headings.len() == 1] { (render_figure(id, &headings, &rows, &format!("{caption}{legend}"))) } }
    }
}
