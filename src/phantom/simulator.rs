//! Renders single scenes to images.

use pgdl_core::ensure;

use super::{BatchRenderer, SampleSpec, Scenario, Scene};
use crate::backend::Program;
use crate::backend::rows::sample_normal;
use crate::error::SimulationError;
use crate::graph::{Graph, Shape};
use crate::instrument::Degradation;
use crate::random::SeededRng;
use crate::{Device, Error, Grid, Image, Precision, Result};

/// The images of one simulated scene.
#[derive(Clone, Debug)]
pub struct Simulation {
    /// The noise-free ground truth.
    pub clean: Image,
    /// The simulated measurement, with NaN for missing voxels.
    pub noisy: Image,
    /// The label of the topmost labelled layer, or 0.
    pub labels: Image,
}

/// Renders `scene` on `grid`, and adds white Gaussian noise of standard deviation `sigma`,
/// generated from `seed`.
pub fn simulate(
    device: &Device,
    scene: &Scene,
    grid: Grid,
    sigma: f64,
    seed: u64,
) -> Result<Simulation> {
    Simulator::new(device, grid, Degradation::default()).simulate(scene, sigma, seed)
}

/// Returns `image` plus white Gaussian noise of standard deviation `sigma`, generated from `seed`.
pub fn add_gaussian_noise(image: &Image, sigma: f64, seed: u64) -> Result<Image> {
    let sample_noise = |index: usize| {
        sigma as f32 * sample_normal::<f32>([seed as u32, (seed >> 32) as u32], index as u32)
    };
    Ok(image.with_samples(
        image
            .samples()
            .iter()
            .enumerate()
            .map(|(index, value)| value + sample_noise(index))
            .collect(),
    )?)
}

/// Renders scenes on one grid and simulates their measurement. It caches the compiled graph.
pub struct Simulator {
    device: Device,
    grid: Grid,
    degradation: Degradation,
    compiled: Option<CompiledRenderer>,
}

struct CompiledRenderer {
    layer_capacity: usize,
    has_diffusion: bool,
    renderer: BatchRenderer,
    program: Program,
}

impl Simulator {
    /// Creates a simulator. Validation and compilation are deferred to [`Simulator::simulate`].
    pub fn new(device: &Device, grid: Grid, degradation: Degradation) -> Self {
        Self { device: device.clone(), grid, degradation, compiled: None }
    }

    /// Renders and measures `scene`. `sigma` is the standard deviation of the Gaussian noise, and
    /// `seed` determines every random part of the measurement.
    pub fn simulate(&mut self, scene: &Scene, sigma: f64, seed: u64) -> Result<Simulation> {
        scene.validate()?;
        self.degradation.validate()?;
        ensure!(
            (0.0..=1e6).contains(&sigma),
            Error::from_parameter("sigma", "a number between 0 and 1e6", sigma)
        );
        let grid = self.grid;
        ensure!(grid.voxel_count() > 0, SimulationError::EmptyGrid { grid });
        let is_reusable = |compiled: &CompiledRenderer| {
            scene.layers.len() <= compiled.layer_capacity
                && (compiled.has_diffusion || scene.diffusion.is_none())
        };
        let compiled = self
            .compiled
            .take()
            .filter(is_reusable)
            .map_or_else(|| self.compile_renderer(scene), Ok)?;
        let CompiledRenderer { renderer, program, .. } = self.compiled.insert(compiled);
        renderer.upload_samples(
            program,
            &[SampleSpec::new(scene.clone(), sigma, &mut SeededRng::new(seed, 1))],
        )?;
        program.run()?;

        let mut noisy = program.read(renderer.noisy)?;
        if let Some(valid_mask) = renderer.valid_mask {
            let masked_values = noisy.iter_mut().zip(program.read(valid_mask)?);
            masked_values
                .filter(|(_, mask_value)| *mask_value == 0.0)
                .for_each(|(value, _)| *value = f32::NAN);
        }
        let mut read_image =
            |tensor| -> Result<Image> { Ok(Image::new(grid, program.read(tensor)?)?) };
        let (clean, labels) = (read_image(renderer.clean)?, read_image(renderer.labels)?);
        Ok(Simulation { clean, noisy: Image::new(grid, noisy)?, labels })
    }

    fn compile_renderer(&self, scene: &Scene) -> Result<CompiledRenderer> {
        let (layer_capacity, has_diffusion) = (
            scene.layers.len().next_power_of_two().max(Scenario::MAX_LAYERS),
            scene.diffusion.is_some(),
        );
        let (mut graph, shape) = (Graph::default(), Shape::new(1, self.grid, 1));
        let diffusion_device = has_diffusion.then_some(&self.device);
        let renderer = BatchRenderer::new(
            &mut graph,
            shape,
            layer_capacity,
            diffusion_device,
            self.degradation,
        )?;
        for output in
            [renderer.clean, renderer.noisy, renderer.labels].into_iter().chain(renderer.valid_mask)
        {
            graph.output(output);
        }
        Ok(CompiledRenderer {
            layer_capacity,
            has_diffusion,
            renderer,
            program: self.device.compile(&graph, Precision::F32)?,
        })
    }
}
