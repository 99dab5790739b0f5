//! Decides whether an image is processed as a volume or as a stack of independent slices.

use std::borrow::Cow;

use crate::Grid;
use crate::backend::VoxelRegion;
use crate::io::Header;

/// An image with fewer slices is processed slice by slice: a 3D network's input would be mostly
/// padding, and the slices may be color channels.
pub const MIN_VOLUME_EXTENT: usize = 8;

/// Returns the shortest axis of `grid` if it has fewer than [`MIN_VOLUME_EXTENT`] voxels.
pub fn find_stack_axis(grid: Grid) -> Option<usize> {
    (0..3)
        .rev()
        .min_by_key(|&axis| grid.sizes()[axis])
        .filter(|&axis| grid.sizes()[axis] < MIN_VOLUME_EXTENT)
}

/// The ratios of slice spacing to in-plane spacing between which the 2D and 3D models are blended,
/// which is more accurate than either. Below the range only the 3D model is used, and above it only
/// the 2D model.
const ANISOTROPY_BLEND_RANGE: [f64; 2] = [1.8, 7.0];

/// The slice axis of an image, and the transposition that moves it to z, where a network expects
/// it.
#[derive(Clone, Copy, Debug)]
pub struct SliceLayout {
    image_grid: Grid,
    slice_axis: Option<usize>,
    /// For a volume of thick slices: the through-plane axis, and the weight of the 2D model.
    thick_slice_blend: Option<(usize, f64)>,
    /// The start and end, along each axis of the image, of the voxels whose result is required.
    output_region: [[usize; 2]; 3],
}

impl SliceLayout {
    /// Derives the layout from the grid and the voxel spacing of `header`.
    pub fn from_header(header: &Header) -> Self {
        let spacing = header.geometry().spacing();
        let compute_anisotropy =
            |axis: usize| spacing[axis] / spacing[(axis + 1) % 3].max(spacing[(axis + 2) % 3]);
        let blend = (0..3)
            .find(|&axis| compute_anisotropy(axis) >= ANISOTROPY_BLEND_RANGE[0])
            .map(|axis| (axis, compute_anisotropy(axis).log(ANISOTROPY_BLEND_RANGE[1])));
        let slice_axis = find_stack_axis(header.grid())
            .or(blend.filter(|(_, weight)| *weight >= 1.0).map(|(axis, _)| axis));
        Self {
            slice_axis,
            thick_slice_blend: blend.filter(|_| slice_axis.is_none()),
            ..Self::from_volume_grid(header.grid())
        }
    }

    /// Lists the layouts in which a pair of 2D and 3D models processes the image, each with its
    /// blend weight. Only the first layout may transpose the image.
    pub fn list_weighted_layouts(self) -> Vec<(Self, f64)> {
        match self.thick_slice_blend {
            Some((axis, weight)) => {
                vec![(Self { slice_axis: Some(axis), ..self }, weight), (self, 1.0 - weight)]
            }
            None => vec![(self, 1.0)],
        }
    }

    /// Returns the layout of the model that has the larger blend weight, which takes half the time.
    pub fn without_blending(self) -> Self {
        let blend_axis =
            self.thick_slice_blend.filter(|(_, weight)| *weight > 0.5).map(|(axis, _)| axis);
        Self { slice_axis: self.slice_axis.or(blend_axis), thick_slice_blend: None, ..self }
    }

    /// Treats `image_grid` as a volume, regardless of its shape.
    pub fn from_volume_grid(image_grid: Grid) -> Self {
        Self {
            image_grid,
            slice_axis: None,
            thick_slice_blend: None,
            output_region: [[0, usize::MAX]; 3],
        }
    }

    /// Derives the layout from `image_grid` alone, for an image whose voxel spacing is unknown.
    pub fn from_grid(image_grid: Grid) -> Self {
        Self { slice_axis: find_stack_axis(image_grid), ..Self::from_volume_grid(image_grid) }
    }

    /// Returns the slice axis of a stack, or the through-plane axis of a volume of thick slices.
    pub fn get_through_plane_axis(self) -> Option<usize> {
        self.slice_axis.or(self.thick_slice_blend.map(|(axis, _)| axis))
    }

    /// Converts a volume to a stack of slices along `axis`. A stack keeps its slice axis.
    pub fn with_default_slice_axis(self, axis: usize) -> Self {
        Self { slice_axis: self.slice_axis.or(Some(axis)), thick_slice_blend: None, ..self }
    }

    /// Replaces the grid but keeps the slice axis, for an image that was padded or cropped.
    pub fn with_image_grid(self, image_grid: Grid) -> Self {
        Self { image_grid, ..self }
    }

    /// Restricts the required output to `region`, so that inference can skip the rest.
    pub fn with_output_region(self, region: VoxelRegion) -> Self {
        Self { output_region: region.map(|range| [range.start, range.end]), ..self }
    }

    /// Returns the output region in the coordinates of the transposed image.
    pub fn get_transposed_output_region(self) -> VoxelRegion {
        self.swap_axes(self.output_region).map(|[start, end]| start..end)
    }

    /// Returns a mask of the image's axes that is false only for the slice axis.
    pub fn spatial_axes(self) -> [bool; 3] {
        [0, 1, 2].map(|axis| Some(axis) != self.slice_axis)
    }

    /// Returns 2 for a stack and 3 for a volume.
    pub fn dimension_count(self) -> usize {
        if self.slice_axis.is_some() { 2 } else { 3 }
    }

    /// Returns the grid of the image as it is stored.
    pub fn image_grid(self) -> Grid {
        self.image_grid
    }

    /// Returns the grid with the slice axis moved to z.
    pub fn transposed_grid(self) -> Grid {
        self.swap_axes(self.image_grid.sizes()).into()
    }

    /// Reorders `values` so that the slice axis is z. Borrows them if no reordering is needed.
    pub fn transpose_values<T: Copy>(self, values: &[T]) -> Cow<'_, [T]> {
        match self.slice_axis {
            Some(0 | 1) => self
                .transposed_grid()
                .iter_positions()
                .map(|position| values[self.image_grid.linear_index(self.swap_axes(position))])
                .collect(),
            _ => Cow::Borrowed(values),
        }
    }

    /// Applies the inverse of [`Self::transpose_values`] in place.
    pub fn undo_transpose<T: Copy>(self, values: &mut [T]) {
        if let Cow::Owned(restored) =
            (Self { image_grid: self.transposed_grid(), ..self }).transpose_values(values)
        {
            values.copy_from_slice(&restored);
        }
    }

    /// Swaps the entries of the slice axis and z in `per_axis_values`.
    pub fn swap_axes<T>(self, mut per_axis_values: [T; 3]) -> [T; 3] {
        per_axis_values.swap(self.slice_axis.unwrap_or(2), 2);
        per_axis_values
    }
}
