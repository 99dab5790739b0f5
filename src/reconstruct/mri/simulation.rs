//! Simulation of an undersampled Cartesian MRI acquisition.

use std::f32::consts::TAU;

use bytemuck::cast_slice;
use num_complex::Complex32;
use pgdl_core::{ensure, ensure_memory};

use crate::backend::rows::sample_normal;
use crate::graph::Shape;
use crate::io::axes::ImageAxis;
use crate::io::header::SourceFormat;
use crate::io::layout::ImageLayout;
use crate::io::samples::SampleEncoding;
use crate::io::{ComplexImage, Header};
use crate::reconstruct::fourier::add_centered_fft;
use crate::reconstruct::operator::run_graph;
use crate::{Device, Error, Grid, Image, Result};

/// The fraction of the sampled lines that forms the fully sampled center of k-space.
const CENTER_LINE_FRACTION: f64 = 0.32;
const MAX_COIL_COUNT: usize = 128;

/// The random streams for the line selection, the image phase and the noise.
const LINE_STREAM: u32 = 1;
const PHASE_STREAM: u32 = 2;
const NOISE_STREAM: u32 = 3;

/// The parameters of a simulated MRI acquisition.
#[derive(Clone, Copy, Debug)]
pub struct MriAcquisition {
    /// The undersampling factor. One in this many readout lines (along x) is sampled: the central
    /// lines, and others at random.
    pub acceleration: f64,
    /// The number of receiver coils, which are evenly spaced on a ring around the z axis.
    pub coil_count: usize,
    /// The standard deviation of the noise in the real and in the imaginary part of each sample.
    pub sigma: f64,
    /// The seed for the line selection, the image's smooth phase and the noise.
    pub seed: u64,
}

/// Simulates the k-space of the first frame of `image`. Also returns the sensitivity maps if there
/// are several coils.
///
/// Both arrays have the axes of `image`, and the coil axis varies slowest: it comes first, or last
/// after NIfTI's x, y and z.
pub fn simulate_kspace(
    image: &Image,
    acquisition: MriAcquisition,
) -> Result<(ComplexImage, Option<ComplexImage>)> {
    let MriAcquisition { acceleration, coil_count, sigma, seed } = acquisition;
    ensure!(
        (1.0..=1e6).contains(&acceleration),
        Error::from_parameter("acceleration", "1 to 1e6", acceleration)
    );
    ensure!(
        (1..=MAX_COIL_COUNT).contains(&coil_count),
        Error::from_parameter("coils", format!("1 to {MAX_COIL_COUNT}"), coil_count)
    );
    let grid = image.grid();
    super::validate_grid(grid)?;
    ensure_memory(48 * coil_count * grid.voxel_count())?;
    let sample_stream = |stream: u32, index: usize| {
        sample_normal::<f32>([seed as u32, (seed >> 32) as u32 ^ stream], index as u32)
    };
    // Maps a voxel to coordinates from -0.5 to 0.5.
    let normalize_position = |position: [usize; 3]| {
        [0, 1, 2].map(|axis| {
            (position[axis] as f32 - (grid.sizes()[axis] / 2) as f32) / grid.sizes()[axis] as f32
        })
    };

    let line_grid = Grid { width: 1, ..grid };
    let sampled_line_count = (line_grid.voxel_count() as f64 / acceleration).ceil() as usize;
    let center_line_count = (CENTER_LINE_FRACTION * sampled_line_count as f64).ceil() as usize;
    let mut line_order: Vec<usize> = (0..line_grid.voxel_count()).collect();
    let compute_squared_radius = |&line: &usize| {
        let coordinates = normalize_position(line_grid.unravel_index(line));
        coordinates[1..].iter().map(|coordinate| coordinate * coordinate).sum::<f32>()
    };
    line_order.sort_by(|a, b| compute_squared_radius(a).total_cmp(&compute_squared_radius(b)));
    line_order[center_line_count..]
        .sort_by(|&a, &b| sample_stream(LINE_STREAM, a).total_cmp(&sample_stream(LINE_STREAM, b)));
    let mut sampling_mask = vec![false; grid.voxel_count()];
    for line in &line_order[..sampled_line_count] {
        sampling_mask[line * grid.width..][..grid.width].fill(true);
    }

    let compute_sensitivity = |coil_index: usize, [x, y, _]: [f32; 3]| {
        let (sin, cos) = (TAU * coil_index as f32 / coil_count as f32).sin_cos();
        let offset_from_coil = Complex32::new(x - 0.9 * cos, y - 0.9 * sin);
        offset_from_coil.inv() * 0.9 / (coil_count as f32).sqrt()
    };
    let sensitivities = (0..coil_count).flat_map(|coil_index| {
        grid.iter_positions()
            .map(move |position| compute_sensitivity(coil_index, normalize_position(position)))
    });
    let maps: Option<Vec<_>> = (coil_count > 1).then(|| sensitivities.collect());
    let apply_quadratic_phase = |(position, magnitude): ([usize; 3], &f32)| {
        let terms =
            normalize_position(position).into_iter().enumerate().map(|(axis, coordinate)| {
                sample_stream(PHASE_STREAM, 2 * axis) * coordinate
                    + sample_stream(PHASE_STREAM, 2 * axis + 1) * coordinate * coordinate
            });
        Complex32::from_polar(*magnitude, sample_stream(PHASE_STREAM, 6) + 2.0 * terms.sum::<f32>())
    };
    let complex_image: Vec<_> =
        grid.iter_positions().zip(image.samples()).map(apply_quadratic_phase).collect();
    let coil_images: Vec<_> = match &maps {
        Some(maps) => maps.iter().zip(complex_image.iter().cycle()).map(|(a, b)| a * b).collect(),
        None => complex_image,
    };
    let mut kspace = run_graph(
        &Device::cpu(),
        Shape::new(coil_count, grid, 2),
        cast_slice(&coil_images),
        |graph, images| add_centered_fft(graph, images, [grid; 2], false),
    )?;
    for (index, value) in kspace.iter_mut().enumerate() {
        let is_sampled = sampling_mask[index / 2 % sampling_mask.len()];
        *value = if is_sampled {
            *value + sigma as f32 * sample_stream(NOISE_STREAM, index)
        } else {
            0.0
        };
    }

    let spatial_axes =
        ImageAxis::SPATIAL.into_iter().zip(grid.sizes()).take(grid.dimension_count());
    let coil_axis = (coil_count > 1).then_some((ImageAxis::Channel, coil_count));
    let axes: Vec<_> = spatial_axes.chain(coil_axis).collect();
    let mut layout = ImageLayout::from_axis_sizes(axes.into_iter().rev());
    if grid.dimension_count() == 3 && image.header().get_spatial_axis_order(false)[0] == 0 {
        layout = layout.select_axes(layout.order());
    }
    let build_array = |samples: &[Complex32]| {
        ComplexImage::from_samples(
            Header::new(layout.clone(), SampleEncoding::FLOAT32, SourceFormat::Npy),
            samples,
        )
    };
    Ok((build_array(cast_slice(&kspace))?, maps.as_deref().map(build_array).transpose()?))
}
