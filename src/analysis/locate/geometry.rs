//! The geometry of a frame, with the transforms that the inner loops need precomputed.

use glam::{DMat3, DVec3};

use crate::Grid;
use crate::analysis::coordinates::{CoordinateSystem, to_dvec3};
use crate::inference::MIN_VOLUME_EXTENT;

/// The grid of a frame and its local coordinates, whose unit is the smallest voxel size.
#[derive(Clone, Copy)]
pub struct FrameGeometry {
    pub coordinates: CoordinateSystem,
    pub grid: Grid,
    pub dimension_count: usize,
    pub voxel_to_local: DMat3,
    pub local_to_voxel: DMat3,
    /// The number of voxels per local unit along each grid axis; 0 for an axis of length 1.
    pub voxels_per_unit: [f64; 3],
    /// The length of the longest axis, in local units.
    pub max_extent: f64,
    /// The lower and upper limits of a fitted center, in local coordinates. They are the outermost
    /// voxels along an axis that is too short to determine a center beyond them, and else infinite.
    pub center_limits: [DVec3; 2],
}

/// An axis-aligned box of voxels, from `start` to `end` exclusive.
#[derive(Clone, Copy)]
pub struct VoxelBox {
    pub start: [usize; 3],
    pub end: [usize; 3],
}

impl VoxelBox {
    pub const EMPTY: Self = Self { start: [usize::MAX; 3], end: [0; 3] };

    /// Computes the smallest box that contains both `self` and `other`.
    pub fn compute_union(self, other: Self) -> Self {
        Self {
            start: [0, 1, 2].map(|axis| self.start[axis].min(other.start[axis])),
            end: [0, 1, 2].map(|axis| self.end[axis].max(other.end[axis])),
        }
    }

    /// Yields every `steps`-th position along each axis, in memory order.
    pub fn iter_positions(self, steps: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
        let iter_axis = move |axis: usize| (self.start[axis]..self.end[axis]).step_by(steps[axis]);
        iter_axis(2)
            .flat_map(move |z| iter_axis(1).flat_map(move |y| iter_axis(0).map(move |x| [x, y, z])))
    }

    /// Yields the position at x = 0 of every `steps`-th row, in memory order.
    pub fn iter_rows(mut self, steps: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
        (self.start[0], self.end[0]) = (0, 1);
        self.iter_positions(steps)
    }
}

impl FrameGeometry {
    pub fn new(coordinates: CoordinateSystem) -> Self {
        let columns = DVec3::AXES.map(|axis| coordinates.map_voxel_to_local(axis));
        let voxel_to_local = DMat3::from_cols(columns[0], columns[1], columns[2]);
        let long_axes =
            coordinates.grid.sizes().into_iter().zip(columns).filter(|(size, _)| *size > 1);
        let center_voxel = (to_dvec3(coordinates.grid.sizes()) - 1.0) / 2.0;
        let frame_center = voxel_to_local * center_voxel;
        let mut half_extents = voxel_to_local.abs() * center_voxel;
        for (local_axis, (size, _)) in long_axes.clone().enumerate() {
            if size >= MIN_VOLUME_EXTENT {
                half_extents[local_axis] = f64::INFINITY;
            }
        }
        Self {
            center_limits: [frame_center - half_extents, frame_center + half_extents],
            coordinates,
            grid: coordinates.grid,
            dimension_count: coordinates.dimension_count,
            voxel_to_local,
            local_to_voxel: voxel_to_local.inverse(),
            voxels_per_unit: coordinates.compute_voxels_per_unit(),
            max_extent: long_axes
                .map(|(size, column)| size as f64 * column.length())
                .fold(1.0, f64::max),
        }
    }

    /// Converts `length` from local units to voxels along each grid axis.
    pub fn convert_to_voxels(&self, length: f64) -> [f64; 3] {
        self.voxels_per_unit.map(|voxel_count| voxel_count * length)
    }

    /// Returns the index of the voxel that is nearest to the local `point`.
    pub fn find_nearest_voxel(&self, point: DVec3) -> usize {
        let last_voxel = to_dvec3(self.grid.sizes()) - 1.0;
        let voxel = (self.local_to_voxel * point).round().max(DVec3::ZERO).min(last_voxel);
        self.grid.linear_index(voxel.to_array().map(|coordinate| coordinate as usize))
    }

    /// Returns whether the local `point` is within one voxel of a voxel center.
    pub fn contains_point(&self, point: DVec3) -> bool {
        let voxel = self.local_to_voxel * point;
        voxel.min_element() >= -1.0 && voxel.cmple(to_dvec3(self.grid.sizes())).all()
    }
}

/// Yields the indices of the 3x3x3 neighborhood of the voxel at `index`, including that voxel.
pub fn iter_neighborhood(grid: Grid, index: usize) -> impl Iterator<Item = usize> {
    let position = grid.unravel_index(index);
    let neighborhood = VoxelBox {
        start: position.map(|coordinate| coordinate.saturating_sub(1)),
        end: [0, 1, 2].map(|axis| grid.sizes()[axis].min(position[axis] + 2)),
    };
    neighborhood.iter_positions([1; 3]).map(move |neighbor| grid.linear_index(neighbor))
}
