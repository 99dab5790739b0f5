//! Small patches of a series, and their singular value decompositions.

use nalgebra::DMatrix;

use super::matrix::compute_eigenpairs;
use crate::Grid;
use crate::inference::SliceLayout;

/// A patch with fewer valid voxels is skipped.
const MIN_VOXEL_COUNT: usize = 12;

/// The side lengths of the patches that hold enough voxels to measure noise, in 2D and in 3D.
pub const LARGE_PATCH_LENGTHS: [usize; 2] = [12, 6];

/// Square or cubic patches that cover a frame evenly.
pub struct PatchGrid {
    frame_grid: Grid,
    patch_size: Grid,
    patch_counts: Grid,
}

impl PatchGrid {
    /// Covers a frame with patches whose sides are `patch_lengths` in 2D and in 3D. Their origins are
    /// at most `step_fraction` of that apart.
    pub fn new(slice_layout: SliceLayout, patch_lengths: [usize; 2], step_fraction: f64) -> Self {
        let (frame_grid, spatial_axes) = (slice_layout.image_grid(), slice_layout.spatial_axes());
        let (lengths, size) =
            (frame_grid.sizes(), patch_lengths[slice_layout.dimension_count() - 2]);
        let sizes =
            [0, 1, 2].map(|axis| if spatial_axes[axis] { size } else { 1 }.min(lengths[axis]));
        let count_patches = |axis: usize| {
            let step = ((step_fraction * sizes[axis] as f64).round() as usize).max(1);
            (lengths[axis] - sizes[axis]).div_ceil(step) + 1
        };
        Self {
            frame_grid,
            patch_size: sizes.into(),
            patch_counts: [0, 1, 2].map(count_patches).into(),
        }
    }

    pub fn get_patch_count(&self) -> usize {
        self.patch_counts.voxel_count()
    }

    /// Lists the voxels of patch `patch_index` that are not `is_excluded`, unless there are too few.
    pub fn list_voxels(&self, patch_index: usize, is_excluded: &[bool]) -> Option<Vec<usize>> {
        let position = self.patch_counts.unravel_index(patch_index);
        let origin = self.frame_grid.linear_index([0, 1, 2].map(|axis| {
            let max_origin = self.frame_grid.sizes()[axis] - self.patch_size.sizes()[axis];
            position[axis] * max_origin / (self.patch_counts.sizes()[axis] - 1).max(1)
        }));
        let offsets = self.patch_size.iter_positions();
        let indices = offsets.map(|offset| origin + self.frame_grid.linear_index(offset));
        let voxels: Vec<usize> = indices.filter(|&index| !is_excluded[index]).collect();
        (voxels.len() >= MIN_VOXEL_COUNT).then_some(voxels)
    }
}

/// Computes the largest eigenvalue that unit noise gives the Gram matrix of a patch: the upper edge
/// of the Marchenko-Pastur law. `correlation_volume` is the number of voxels per independent sample.
pub fn compute_noise_edge(voxel_count: usize, frame_count: usize, correlation_volume: f64) -> f64 {
    ((voxel_count as f64).sqrt() + (frame_count as f64 * correlation_volume).sqrt()).powi(2)
}

/// Computes the smaller of the two Gram matrices of `patch`.
pub fn compute_gram_matrix(patch: &DMatrix<f32>) -> DMatrix<f64> {
    let transposed = patch.transpose();
    if patch.nrows() < patch.ncols() { patch * transposed } else { transposed * patch }.cast()
}

/// The leading terms of a singular value decomposition.
pub struct TruncatedSvd {
    /// One unit vector over the voxels per column.
    pub spatial_vectors: DMatrix<f32>,
    /// One unit vector over the frames per column.
    pub temporal_vectors: DMatrix<f32>,
    pub singular_values: Vec<f64>,
}

impl TruncatedSvd {
    /// Decomposes `patch`, given its `gram_matrix`. `select_rank` receives the eigenvalues of that
    /// matrix in descending order, and returns how many to keep, all of which must be positive.
    pub fn new(
        patch: &DMatrix<f32>,
        gram_matrix: DMatrix<f64>,
        select_rank: impl FnOnce(&[f64]) -> usize,
    ) -> Option<Self> {
        let (eigenvalues, eigenvectors) = compute_eigenpairs(gram_matrix)?;
        let rank = select_rank(&eigenvalues);
        let singular_values: Vec<f64> = eigenvalues[..rank].iter().map(|x| x.sqrt()).collect();
        let (vectors, is_wide) =
            (eigenvectors.columns(0, rank).into_owned(), patch.nrows() < patch.ncols());
        let mut duals = if is_wide { patch.transpose() * &vectors } else { patch * &vectors };
        for (mut dual, &value) in duals.column_iter_mut().zip(&singular_values) {
            dual /= value as f32;
        }
        let (spatial_vectors, temporal_vectors) =
            if is_wide { (vectors, duals) } else { (duals, vectors) };
        Some(Self { spatial_vectors, temporal_vectors, singular_values })
    }

    /// Multiplies each spatial vector by `compute_scale` of its singular value.
    pub fn scale_spatial_vectors(&self, compute_scale: impl Fn(f64) -> f64) -> DMatrix<f32> {
        let mut scaled = self.spatial_vectors.clone();
        for (mut vector, &value) in scaled.column_iter_mut().zip(&self.singular_values) {
            vector *= compute_scale(value) as f32;
        }
        scaled
    }
}
