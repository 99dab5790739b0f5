//! The prior: what is known about the image, and the denoising networks that enforce it.

use std::sync::Arc;

use pgdl_core::mirror_index;
use pgdl_image::statistics::{compute_quantiles, sample_valid_values, sum_deterministic};

use crate::backend::{DeviceBuffer, Program};
use crate::graph::{Axis, Expr, Graph, Shape, Tensor};
use crate::inference::{ModelChoice, SliceLayout, Tiling, select_denoising_model};
use crate::nn::correction::{add_correction, get_max_correction};
use crate::nn::{ConvLayer, Model, NORMALIZED_NOISE_SIGMA};
use crate::noise::dct;
use crate::{Device, Grid, Result};

/// A solve cycles through this many networks: one per slice axis, and the final one.
const MAX_NETWORK_COUNT: usize = 4;
/// Without photon noise, the variance doubles this many sigmas from the median.
const MAX_KNEE: f64 = 300.0;

/// What is known about the unknown image, besides that it resembles the denoiser's training data.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Prior {
    /// Whether the image has no negative values.
    pub is_nonnegative: bool,
    /// The slice axis of a stack. If `None`, it follows from the grid.
    pub(super) slice_layout: Option<SliceLayout>,
    /// How the uncertainty grows with the intensity, if the measurements are photon counts.
    pub(super) photon_noise: Option<VarianceLaw>,
}

/// A variance that is proportional to `1 + |x - center| / doubling_distance`, and 1 at `mean`.
#[derive(Clone, Copy, Debug)]
pub struct VarianceLaw {
    pub center: f64,
    pub doubling_distance: f64,
    pub mean: f64,
}

impl VarianceLaw {
    pub fn compute_variance(self, value: f64) -> f64 {
        let [variance, mean_variance] =
            [value, self.mean].map(|value| (value - self.center).abs() + self.doubling_distance);
        variance / mean_variance
    }
}

/// The network of a denoising pass. A model other than the built-in one is used as it is.
#[derive(Clone, Copy, PartialEq)]
pub enum NetworkChoice {
    /// The small 2D network, which cycles through the slice axes of a volume.
    Draft,
    /// The 2D model, likewise.
    Slicewise,
    /// The 2D or 3D model.
    Full,
}

/// One application of a denoiser to one channel of the image.
#[derive(Clone, Copy)]
pub struct DenoisingPass {
    pub channel: usize,
    /// Selects the flips and the slice axis, so that directional errors do not accumulate.
    pub iteration: usize,
    pub network: NetworkChoice,
    /// The noise sigma at `center`. The variance doubles `knee` sigmas from there.
    pub sigma: f64,
    pub center: f64,
    pub knee: f64,
}

/// The statistics of the direct estimate that set the scale of the schedule.
pub struct Contrast {
    /// The RMS of the middle frequencies, which noise and aliasing hardly affect.
    pub detail_rms: f64,
    median: f64,
    /// The distance from the median within which nearly all voxels lie.
    pub range: f64,
    local_means: Vec<f32>,
}

impl Contrast {
    /// Measures the first channel of `image`.
    pub fn new(image: &[f32], shape: Shape) -> Self {
        let values: Vec<f32> = image.iter().step_by(shape.channel_count).copied().collect();
        let [mut band, local_means] = [1.0, 4.0].map(|sigma| {
            let mut smoothed = values.clone();
            dct::apply_gaussian_filter(&mut smoothed, shape.grid, [true; 3], sigma);
            smoothed
        });
        crate::filter::add_scaled(&mut band, &local_means, -1.0);
        let detail_rms =
            (sum_deterministic(&band, |value| f64::from(value).powi(2)) / band.len() as f64).sqrt();
        let [low, median, high] =
            compute_quantiles(&mut sample_valid_values(&values), [0.0005, 0.5, 0.9995]);
        Self {
            detail_rms,
            median,
            range: (high - median).max(median - low).max(detail_rms),
            local_means,
        }
    }

    /// Computes the inverse variance of each voxel, if `prior` has photon noise.
    pub fn compute_voxel_weights(&self, prior: &Prior) -> Option<Arc<[f32]>> {
        let law = prior.photon_noise?;
        Some(
            self.local_means
                .iter()
                .map(|&mean| law.compute_variance(f64::from(mean).max(law.center)).recip() as f32)
                .collect(),
        )
    }

    /// Describes the denoising of `channel` for noise of `sigma` at the mean intensity.
    pub fn build_pass(
        &self,
        prior: &Prior,
        sigma: f64,
        channel: usize,
        iteration: usize,
        network: NetworkChoice,
    ) -> DenoisingPass {
        let center = if channel == 0 { self.median } else { 0.0 };
        let knee = MAX_KNEE;
        let pass = DenoisingPass { channel, iteration, network, sigma, center, knee };
        let Some(law) = prior.photon_noise else { return pass };
        let sigma = sigma * law.compute_variance(law.center).sqrt();
        DenoisingPass {
            sigma,
            center: law.center,
            knee: (knee.recip() + sigma / law.doubling_distance).recip(),
            ..pass
        }
    }
}

/// Denoises images of one shape on a device.
pub struct DeviceDenoiser<'a> {
    device: &'a Device,
    model: &'a ModelChoice,
    shape: Shape,
    slice_layout: SliceLayout,
    budget_bytes: usize,
    /// The compiled networks, oldest first, each with whether it is the draft and its spatial axes.
    networks: Vec<((bool, [bool; 3]), TiledDenoiser)>,
}

impl<'a> DeviceDenoiser<'a> {
    pub fn new(
        device: &'a Device,
        model: &'a ModelChoice,
        shape: Shape,
        prior: &Prior,
        budget_bytes: usize,
    ) -> Self {
        let slice_layout = prior.slice_layout.unwrap_or(SliceLayout::from_grid(shape.grid));
        let slice_layout = slice_layout.with_image_grid(shape.grid).without_blending();
        Self { device, model, shape, slice_layout, budget_bytes, networks: Vec::new() }
    }

    pub fn is_volume(&self) -> bool {
        self.slice_layout.dimension_count() == 3
    }

    /// Applies `pass` to `image` in place.
    pub fn denoise_image(&mut self, image: &mut DeviceBuffer, pass: DenoisingPass) -> Result<()> {
        let network =
            if *self.model == ModelChoice::General { pass.network } else { NetworkChoice::Full };
        let is_draft = network == NetworkChoice::Draft;
        let layout = match network != NetworkChoice::Full {
            true => self.slice_layout.with_default_slice_axis(pass.iteration % 3),
            false => self.slice_layout,
        };
        let key = (is_draft, layout.spatial_axes());
        if self.networks.iter().all(|(cached_key, _)| *cached_key != key) {
            let budget_bytes = self.budget_bytes;
            // Each program also holds two images, so those of a large volume are not all kept.
            if self.networks.iter().map(|(_, network)| network.program.total_bytes()).sum::<usize>()
                > budget_bytes
            {
                self.networks.clear();
            }
            let model = if is_draft {
                Model::get_draft_denoiser()
            } else {
                select_denoising_model(self.model, layout)?
            };
            let tile_bytes = if is_draft { budget_bytes / MAX_NETWORK_COUNT } else { budget_bytes };
            self.networks.push((
                key,
                TiledDenoiser::new(self.device, model, self.shape, layout, tile_bytes)?,
            ));
        }
        let mut networks = self.networks.iter_mut();
        let (_, network) =
            networks.find(|(cached_key, _)| *cached_key == key).expect("it was just compiled");
        network.denoise_image(image, pass)
    }
}

/// A program that adds the corrections of one tile to its result.
struct TiledDenoiser {
    program: Program,
    tensors: TileTensors,
    tiling: Tiling,
    layout: SliceLayout,
}

struct TileTensors {
    image: Tensor,
    result: Tensor,
    /// The sigma, center and knee of the pass.
    parameters: Tensor,
    /// The indices that gather the tile from the image, and the image from the tile.
    indices: [Tensor; 2],
}

impl TileTensors {
    fn build_graph(
        model: &Model,
        shape: Shape,
        layout: SliceLayout,
        tile_size: Grid,
    ) -> (Graph, Self, Vec<ConvLayer>) {
        let mut graph = Graph::default();
        let (tile_shape, axes) = (Shape::new(1, tile_size, 1), layout.swap_axes([0, 1, 2]));
        let [image, result, parameters] =
            [shape, shape, Shape::matrix(3, 1)].map(|shape| graph.input(shape));
        let indices = [tile_shape, shape]
            .map(|shape| graph.input(Shape::matrix(shape.extents()[..4].iter().sum(), 1)));
        let [sigma, center, knee] =
            [0, 1, 2].map(|index| graph.slice(parameters, Axis::X, index..index + 1));
        let compute_magnitude = |value: Expr| value.clone().max(value * -1.0);
        // A square root stabilizes the variance, and keeps bright objects within the network's range.
        let deviation = (graph.gather(image, indices[0], axes, tile_shape) - center) / sigma;
        let root = (compute_magnitude(deviation.clone()) / knee + 1.0).sqrt();
        let input = graph.map(deviation * (2.0 * NORMALIZED_NOISE_SIGMA) / (root + 1.0));
        let (correction, layers) = add_correction(&mut graph, model, input);
        let limit = get_max_correction(model).map_or(1e9, f64::from);
        let stabilized = input / NORMALIZED_NOISE_SIGMA;
        let corrected =
            stabilized.clone() + (correction / NORMALIZED_NOISE_SIGMA).clamp(-limit, limit);
        let [before, after] = [stabilized, corrected]
            .map(|value| value.clone() * (compute_magnitude(value) * 0.25 / knee + 1.0));
        let change = graph.map((after - before) * sigma);
        let change = graph.gather(change, indices[1], axes, shape);
        graph.update(result, result + change);
        (graph, Self { image, result, parameters, indices }, layers)
    }
}

impl TiledDenoiser {
    fn new(
        device: &Device,
        model: &Model,
        shape: Shape,
        layout: SliceLayout,
        tile_bytes: usize,
    ) -> Result<Self> {
        let precision = device.select_fastest_precision();
        let build_graph = |tile_size| TileTensors::build_graph(model, shape, layout, tile_size);
        let network = model.network();
        let tiling = Tiling::fit_to_memory_budget(
            layout.transposed_grid(),
            network.build_graph(network.min_input_grid()).compute_receptive_field(),
            device,
            precision,
            tile_bytes + 2 * size_of::<f32>() * shape.element_count(),
            |tile_size| build_graph(tile_size).0,
        )?;
        let (graph, tensors, layers) = build_graph(tiling.tile_size);
        let mut program = device.compile(&graph, precision)?;
        model.upload_weights(&mut program, &layers)?;
        Ok(Self { program, tensors, tiling, layout })
    }

    fn denoise_image(&mut self, image: &mut DeviceBuffer, pass: DenoisingPass) -> Result<()> {
        let Self { program, tensors, tiling, layout } = self;
        program.copy_from_buffer(tensors.image, image)?;
        program.copy_from_buffer(tensors.result, image)?;
        program.write(
            tensors.parameters,
            &[pass.sigma, pass.center, pass.knee].map(|value| value as f32),
        )?;
        let sizes = layout.transposed_grid().sizes();
        let flip_index = |axis: usize, index: usize| {
            let is_flipped = pass.iteration >> layout.swap_axes([0, 1, 2])[axis] & 1 == 1;
            if is_flipped { sizes[axis] - 1 - index } else { index }
        };
        for tile in tiling.iter_tiles() {
            let image_indices = (0..3).flat_map(|axis| {
                let indices = tile.origin[axis]..tile.origin[axis] + tiling.tile_size.sizes()[axis];
                indices.map(move |index| {
                    flip_index(axis, mirror_index(index as isize, sizes[axis])) as f32
                })
            });
            let image_indices: Vec<f32> =
                [pass.channel as f32].into_iter().chain(image_indices).collect();
            let mut tile_indices = vec![-1.0; image.shape().channel_count];
            tile_indices[pass.channel] = 0.0;
            for axis in layout.swap_axes([0, 1, 2]) {
                tile_indices.extend((0..sizes[axis]).map(|index| match flip_index(axis, index) {
                    index if tile.output_region[axis].contains(&index) => {
                        (index - tile.origin[axis]) as f32
                    }
                    _ => -1.0,
                }));
            }
            program.write(tensors.indices[0], &image_indices)?;
            program.write(tensors.indices[1], &tile_indices)?;
            program.run()?;
        }
        Ok(program.copy_to_buffer(tensors.result, image)?)
    }
}
