//! Computes the sinograms of an image.

use pgdl_core::{ensure, ensure_memory};

use super::angles::MAX_VIEW_COUNT;
use super::layout::{CtAxes, permute_axes, resize_header, unpermute_axes};
use super::operator::{add_directions, is_in_circle};
use super::{Angles, Beam};
use crate::error::ReconstructError;
use crate::graph::{ScanGeometry, Shape};
use crate::reconstruct::operator::run_graph;
use crate::{Device, Grid, Image, Result};

/// Validates that the slices of `image` are square, and returns its default axes and slice width.
fn validate_square_slices(image: &Image) -> Result<(CtAxes, usize)> {
    let (axes, ..) = CtAxes::select_default_axes(image.header())?;
    let [width, height, _] = axes.image.map(|axis| image.grid().sizes()[axis]);
    ensure!(
        width == height && width <= MAX_VIEW_COUNT,
        ReconstructError::UnsupportedSliceShape { width, height, max_width: MAX_VIEW_COUNT }
    );
    Ok((axes, width))
}

/// Returns `image` with zeros outside each slice's inscribed circle, the region that all views
/// cover.
pub fn within_circle(image: &Image) -> Result<Image> {
    let (axes, width) = validate_square_slices(image)?;
    let [column_axis, row_axis, _] = axes.image;
    let mask_voxel = |(position, &value): ([usize; 3], &f32)| {
        if is_in_circle(width, [position[column_axis], position[row_axis]]) { value } else { 0.0 }
    };
    let samples =
        image.frames().flat_map(|frame| image.grid().iter_positions().zip(frame).map(mask_voxel));
    Ok(image.with_samples(samples.collect())?)
}

/// Computes the sinogram (Radon transform) of each slice of `image`. An [`Angles::Range`] gives 180
/// views.
pub fn project(device: &Device, image: &Image, angles: &Angles) -> Result<Image> {
    project_beam(device, image, angles, Beam::Parallel)
}

/// Runs [`project`] for any `beam`. The detector has one pixel per column and slice of `image`.
pub fn project_beam(device: &Device, image: &Image, angles: &Angles, beam: Beam) -> Result<Image> {
    let (axes, width) = validate_square_slices(image)?;
    let geometry =
        ScanGeometry { axis_position: (width / 2) as f64, source: beam.to_point_source(width)? };
    let angles =
        angles.resolve_degrees(None, if geometry.source.is_some() { 360.0 } else { 180.0 })?;
    let slice_count = image.grid().sizes()[axes.image[2]];
    let sinogram_grid = Grid::volume(width, angles.len(), slice_count);
    ensure_memory(4 * (image.frames().len() + 2) * sinogram_grid.voxel_count())?;
    let (shape, mut samples) =
        (Shape::new(1, Grid::volume(width, width, slice_count), 1), Vec::new());
    for frame in image.frames() {
        let sinogram = run_graph(
            device,
            shape,
            &permute_axes(frame, image.grid(), axes.image),
            |graph, slices| {
                let directions = add_directions(graph, &angles);
                graph.project(slices, directions, geometry, width)
            },
        )?;
        samples.extend(unpermute_axes(&sinogram, sinogram_grid, axes.sinogram));
    }
    let header = resize_header(&image.header().without_alpha(), axes.sinogram, sinogram_grid);
    Ok(Image::from_frames(header, samples)?)
}
