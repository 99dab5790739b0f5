//! Non-Cartesian trajectories, and the order of their k-space samples.

use std::f32::consts::PI;
use std::path::Path;

use num_complex::Complex32;
use pgdl_core::{ensure, ensure_memory};

use super::nufft::Nufft;
use crate::error::ReconstructError;
use crate::graph::Fft;
use crate::io::header::SourceFormat;
use crate::io::{self, ComplexImage, Header};
use crate::{Error, Grid, Image, Result};

/// The positions of non-Cartesian k-space samples.
#[derive(Clone, Debug)]
pub struct Trajectory {
    /// The lengths of the sample axes, without those of length 1.
    sample_shape: Vec<usize>,
    /// The x, y and z of each sample, in C order.
    frequencies: Vec<[f32; 3]>,
    grid: Grid,
    /// Whether the image's first array axis is x, as in BART, and not its last.
    is_x_first: bool,
}

/// Returns the shape of `image` without the axes of length 1, and the index of each of its elements,
/// in C order, in its samples.
fn list_sample_indices(image: &Image) -> (Vec<usize>, Vec<usize>) {
    let axes = image.shape().into_iter().zip(image.compute_strides()).filter(|&(size, _)| size > 1);
    let indices = axes.clone().fold(vec![0], |starts: Vec<usize>, (size, stride)| {
        starts
            .into_iter()
            .flat_map(|start| (0..size).map(move |index| start + index * stride))
            .collect()
    });
    (axes.map(|(size, _)| size).collect(), indices)
}

impl Trajectory {
    /// Creates a trajectory from `coordinates`, whose last axis is (y, x) or (z, y, x) as in SigPy, or
    /// else whose first axis is (x, y) or (x, y, z) as in BART.
    ///
    /// The unit is cycles per field of view, and `size` defaults to the grid that just holds the
    /// samples. With `size`, coordinates within ±0.5 are in cycles per voxel, and those within ±π in
    /// radians per voxel.
    pub fn new(coordinates: &Image, size: Option<Grid>) -> Result<Self> {
        let (mut sample_shape, indices) = list_sample_indices(coordinates);
        let get_value = |index: usize| coordinates.samples()[indices[index]];
        let (component_count, is_last) = match sample_shape[..] {
            [_, .., count @ (2 | 3)] => (count, true),
            [count @ (2 | 3), _, ..] => (count, false),
            _ => {
                return Err(ReconstructError::InvalidTrajectoryShape {
                    shape: coordinates.shape(),
                }
                .into());
            }
        };
        sample_shape.remove(if is_last { sample_shape.len() - 1 } else { 0 });
        let sample_count = indices.len() / component_count;
        ensure!(
            sample_count <= Nufft::MAX_SAMPLE_COUNT,
            Error::from_parameter(
                "trajectory",
                format!("at most {} samples", Nufft::MAX_SAMPLE_COUNT),
                sample_count
            )
        );
        ensure!(
            coordinates.samples().iter().all(|value| value.is_finite()),
            ReconstructError::NonFiniteArray { array_name: "trajectory" }
        );
        let read_frequency = |sample: usize| {
            [0, 1, 2].map(|axis| match (axis < component_count, is_last) {
                (false, _) => 0.0,
                (true, true) => get_value((sample + 1) * component_count - 1 - axis),
                (true, false) => get_value(axis * sample_count + sample),
            })
        };
        let mut frequencies: Vec<[f32; 3]> = (0..sample_count).map(read_frequency).collect();
        let mut extents = [0, 1, 2].map(|axis| {
            frequencies.iter().map(|frequency| frequency[axis].abs()).fold(0.0, f32::max)
        });
        let max_extent = extents.into_iter().fold(0.0, f32::max);
        if max_extent < 1.001 * PI {
            let sizes = size.ok_or(ReconstructError::NormalizedTrajectory { max_extent })?.sizes();
            let period = if max_extent < 0.501 { 1.0 } else { 2.0 * PI };
            let scale_frequency = |frequency: [f32; 3]| {
                [0, 1, 2].map(|axis| frequency[axis] * sizes[axis] as f32 / period)
            };
            frequencies.iter_mut().for_each(|frequency| *frequency = scale_frequency(*frequency));
            extents = scale_frequency(extents);
        }
        let grid = size.unwrap_or(
            extents.map(|extent| ((extent - 0.01).ceil().min(1e6) as usize * 2).max(1)).into(),
        );
        let max_length = Fft::MAX_LENGTH / 2;
        ensure!(
            grid.sizes().iter().all(|size| (1..=max_length).contains(size)),
            ReconstructError::AxisTooLong { grid, max_length }
        );
        ensure_memory(200 * grid.voxel_count() + 100 * sample_count)?;
        let is_covered = |axis: usize| {
            extents[axis]
                <= if grid.sizes()[axis] > 1 { 0.5 * grid.sizes()[axis] as f32 + 1.0 } else { 0.01 }
        };
        ensure!((0..3).all(is_covered), ReconstructError::TrajectoryExceedsGrid { extents, grid });
        Ok(Self { sample_shape, frequencies, grid, is_x_first: !is_last })
    }

    /// Reads the coordinates from an image file, or from the real part of a BART `.cfl` file.
    pub fn load(path: impl AsRef<Path>, size: Option<Grid>) -> Result<Self> {
        let path = path.as_ref();
        let coordinates =
            match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("cfl")) {
                true => ComplexImage::read(path, &Default::default())?.real().clone(),
                false => io::read(path)?,
            };
        Self::new(&coordinates, size).map_err(|error| Error::in_file(path, error))
    }

    pub(super) fn get_grid(&self) -> Grid {
        self.grid
    }

    /// Builds the header of the image, whose axes have the order of the coordinates.
    pub(super) fn build_image_header(&self) -> Result<Header> {
        let mut header =
            Image::new(self.grid, vec![0.0; self.grid.voxel_count()])?.header().clone();
        if self.is_x_first {
            let reversed_axes: Vec<usize> = (0..header.shape().len()).rev().collect();
            header.layout = header.layout.select_axes(&reversed_axes);
            header.source_format = SourceFormat::Npy;
        }
        Ok(header)
    }

    pub(in crate::reconstruct) fn build_nufft(&self) -> Nufft {
        Nufft::new(self.grid, &self.frequencies)
    }

    /// Returns the samples of `kspace` coil by coil, in the order and with the padding of `nufft`.
    pub(super) fn arrange_kspace(
        &self,
        kspace: &ComplexImage,
        nufft: &Nufft,
    ) -> Result<Vec<Complex32>> {
        let (shape, indices) = list_sample_indices(kspace.real());
        let (sample_count, coil_count) =
            (self.frequencies.len(), indices.len() / self.frequencies.len());
        let [coil_stride, sample_stride] = match &shape[..] {
            all if all == self.sample_shape => [0, 1],
            [_, rest @ ..] if rest == self.sample_shape => [sample_count, 1],
            [rest @ .., _] if rest == self.sample_shape => [1, coil_count],
            _ => {
                let sample_shape = self.sample_shape.clone();
                return Err(ReconstructError::TrajectoryShapeMismatch {
                    sample_shape,
                    kspace_shape: shape,
                }
                .into());
            }
        };
        let mut samples = Vec::new();
        for coil in 0..coil_count {
            samples.extend(nufft.trajectory_indices.iter().map(|sample| {
                let index = indices[coil * coil_stride + sample * sample_stride];
                Complex32::new(kspace.real().samples()[index], kspace.imaginary()[index])
            }));
            samples.resize((coil + 1) * nufft.sample_grid.voxel_count(), Complex32::ZERO);
        }
        Ok(samples)
    }

    /// Returns `maps` coil by coil with x fastest. Their shape is `(coils, [z,] y, x)`, or BART's
    /// `(x, y, [z,] coils)`.
    pub(super) fn arrange_maps(
        &self,
        maps: &ComplexImage,
        coil_count: usize,
    ) -> Result<Vec<Complex32>> {
        let (maps_shape, indices) = list_sample_indices(maps.real());
        let Grid { width, height, depth } = self.grid;
        let expected: Vec<usize> =
            [coil_count, depth, height, width].into_iter().filter(|&size| size > 1).collect();
        let get_sample = |index: usize| {
            Complex32::new(maps.real().samples()[indices[index]], maps.imaginary()[indices[index]])
        };
        if maps_shape == expected {
            return Ok((0..indices.len()).map(get_sample).collect());
        }
        ensure!(
            maps_shape.iter().rev().eq(&expected),
            ReconstructError::MapsShapeMismatch { maps_shape, kspace_shape: expected }
        );
        let positions = (0..coil_count)
            .flat_map(|coil| self.grid.iter_positions().map(move |position| (coil, position)));
        Ok(positions
            .map(|(coil, [x, y, z])| get_sample(((x * height + y) * depth + z) * coil_count + coil))
            .collect())
    }
}
