//! Compiles the program of each workload, and fills its inputs.

use std::convert::identity;
use std::f32::consts::PI;

use pgdl_core::ensure;

use super::workload::{BenchmarkCase, Workload};
use crate::analysis::SsimNodes;
use crate::backend::Program;
use crate::backend::rows::sample_normal;
use crate::cli::error::{CliError, CliResult};
use crate::graph::{Conv, Expr, Graph, ScanGeometry, Shape, Tensor};
use crate::nn::{Model, Network};
use crate::phantom::Scenario;
use crate::physics::PhysicsConstraints;
use crate::random::SeededRng;
use crate::train::{
    BatchPipeline, DataConfig, LossConfig, TrainingBatch, TrainingStep, UpdateRule,
};
use crate::{Device, Error, Grid, Precision};

const LEARNING_RATE: f32 = 1e-4;

/// A compiled workload whose inputs are on the device.
pub struct BenchmarkSetup {
    pub program: Program,
    /// The number of voxels in the whole batch.
    pub voxel_count: usize,
    /// The precision that the device uses.
    pub precision: Precision,
    pub model: Option<Model>,
    /// The single-channel images and scalars that `--dump` saves.
    pub named_tensors: Vec<(&'static str, Tensor)>,
}

impl BenchmarkSetup {
    /// Compiles `case` for `device`. A training step stores the network's output only if
    /// `is_for_dump` is set.
    pub fn new(case: BenchmarkCase, device: &Device, is_for_dump: bool) -> CliResult<Self> {
        use Workload::*;
        let BenchmarkCase { workload, precision, width, batch_size, grid } = case;
        let (.., default_grid) = workload.get_default_sizes();
        let dimensions = default_grid.dimension_count();
        // Unlike in training, the last layer is not initialized to zero, so that the dumped results
        // depend on every layer.
        let create_model = || {
            Model::with_random_weights(Network::EncoderDecoder { dimensions, width }, 0, |layer| {
                layer.init_gain.max(0.3)
            })
        };
        let shape = Shape::new(batch_size, grid, 1);
        let builder = BenchmarkBuilder { device, precision, graph: Graph::default(), shape };
        match workload {
            Train2d | Train3d | Train2dLarge | Train3dLarge => {
                builder.build_training_benchmark(create_model()?, is_for_dump)
            }
            Infer2d | Infer3d | Infer2dLarge | Infer3dLarge => {
                builder.build_inference_benchmark(create_model()?)
            }
            General2d | General3d => {
                builder.build_inference_benchmark(Model::get_general_denoiser(dimensions).clone())
            }
            Layer | LayerPlain => builder.build_conv_benchmark(width, workload == LayerPlain),
            Synthesis2d | Synthesis3d => builder.build_synthesis_benchmark(),
            Project | BackProject => {
                builder.build_projection_benchmark(width, workload == BackProject)
            }
            Ssim => builder.build_ssim_benchmark(),
            // These have no single program, and are timed with `FileBenchmark`.
            File2d | File3d => Err(CliError::UnsupportedDumpWorkload),
        }
    }

    /// Fills `input` with standard normal samples, mapped through `transform`.
    fn write_random_input(
        &mut self,
        input: Tensor,
        transform: impl Fn(f32) -> f32,
    ) -> CliResult<()> {
        let keys = [input.id as u32, 0];
        let values = (0..input.shape().element_count())
            .map(|index| transform(sample_normal(keys, index as u32)));
        Ok(self.program.write(input, &values.collect::<Vec<_>>())?)
    }
}

/// The graph of a workload under construction.
struct BenchmarkBuilder<'a> {
    device: &'a Device,
    precision: Precision,
    graph: Graph,
    /// The shape of a batch of single-channel images.
    shape: Shape,
}

impl BenchmarkBuilder<'_> {
    fn build_training_benchmark(
        mut self,
        model: Model,
        stores_output: bool,
    ) -> CliResult<BenchmarkSetup> {
        model.network().validate_input_size(self.shape.grid).map_err(Error::from)?;
        let [noisy, clean, boundary] = [(); 3].map(|()| self.graph.input(self.shape));
        let step = TrainingStep::new(
            &mut self.graph,
            model.network(),
            LossConfig::default(),
            UpdateRule::default(),
            &TrainingBatch::new(noisy, clean, boundary),
        );
        if stores_output {
            self.graph.output(step.output);
        }
        let mut setup = self.compile_graph(self.precision)?;
        model.upload_weights(&mut setup.program, &step.layers)?;
        setup.program.write(step.optimizer.learning_rate, &[LEARNING_RATE])?;
        setup.write_random_input(noisy, identity)?;
        setup.write_random_input(clean, identity)?;
        setup.write_random_input(boundary, |value| f32::from(value > 1.3))?;
        let named_tensors = vec![
            ("input", noisy),
            ("target", clean),
            ("boundary", boundary),
            ("output", step.output),
            ("loss", step.loss),
        ];
        Ok(BenchmarkSetup { model: Some(model), named_tensors, ..setup })
    }

    fn build_inference_benchmark(mut self, model: Model) -> CliResult<BenchmarkSetup> {
        model.network().validate_input_size(self.shape.grid).map_err(Error::from)?;
        let input = self.graph.input(self.shape);
        let (output, layers) = model.network().add_forward_pass(&mut self.graph, input);
        self.graph.output(output);
        let mut setup = self.compile_graph(self.precision)?;
        model.upload_weights(&mut setup.program, &layers)?;
        setup.write_random_input(input, identity)?;
        let named_tensors = vec![("input", input), ("output", output)];
        Ok(BenchmarkSetup { model: Some(model), named_tensors, ..setup })
    }

    /// Builds one convolution with ReLU. It always runs in f32, so that the plain WGSL kernel and
    /// the tuned kernels do the same arithmetic.
    fn build_conv_benchmark(
        mut self,
        channel_count: usize,
        uses_plain_wgsl: bool,
    ) -> CliResult<BenchmarkSetup> {
        let conv = Conv::new(self.shape.grid.dimension_count());
        let input = self.graph.input(self.shape.with_channels(channel_count));
        let weights = self.graph.input(conv.weight_shape(channel_count, channel_count));
        let pre_activation = self.graph.conv(conv, input, weights);
        let output = self.graph.map(Expr::from(pre_activation).relu());
        self.graph.output(output);
        let mut setup = self.compile_graph(Precision::F32)?;
        if uses_plain_wgsl {
            setup.program = self.device.compile_plain_wgsl(&self.graph)?;
        }
        setup.write_random_input(input, identity)?;
        setup.write_random_input(weights, identity)?;
        Ok(setup)
    }

    fn build_synthesis_benchmark(mut self) -> CliResult<BenchmarkSetup> {
        let config = DataConfig::new(Scenario::General, self.shape.grid, self.shape.batch_size);
        let mut pipeline = BatchPipeline::new(
            &mut self.graph,
            self.device,
            &config,
            PhysicsConstraints::default(),
            None,
        )?;
        self.graph.output(pipeline.batch.noisy);
        self.graph.output(pipeline.batch.target);
        let mut setup = self.compile_graph(Precision::F32)?;
        pipeline.upload_batch(&mut setup.program, 0, SeededRng::new(0, 0))?;
        Ok(setup)
    }

    /// Builds a CT forward projection or, if `is_adjoint`, a backprojection, with `view_count`
    /// evenly spaced angles.
    fn build_projection_benchmark(
        mut self,
        view_count: usize,
        is_adjoint: bool,
    ) -> CliResult<BenchmarkSetup> {
        let Grid { width, height, depth } = self.shape.grid;
        ensure!(width == height, CliError::NonSquareSlice { size: self.shape.grid });
        let input_height = if is_adjoint { view_count } else { height };
        let input = self.graph.input(Shape::new(
            1,
            Grid::volume(width, input_height, self.shape.batch_size * depth),
            1,
        ));
        let directions = self.graph.input(Shape::matrix(view_count, 2));
        let geometry = ScanGeometry { axis_position: (width / 2) as f64, source: None };
        let add_projection = if is_adjoint { Graph::back_project } else { Graph::project };
        let output = add_projection(&mut self.graph, input, directions, geometry, width);
        self.graph.output(output);
        let mut setup = self.compile_graph(Precision::F32)?;
        let angles = (0..view_count).map(|view| PI * view as f32 / view_count as f32);
        let unit_vectors: Vec<_> = angles.flat_map(|angle| [angle.cos(), angle.sin()]).collect();
        setup.program.write(directions, &unit_vectors)?;
        setup.write_random_input(input, identity)?;
        Ok(setup)
    }

    fn build_ssim_benchmark(mut self) -> CliResult<BenchmarkSetup> {
        self.shape.batch_size = 1;
        let ssim = SsimNodes::new(&mut self.graph, self.shape.grid, self.shape.grid, false);
        let mut setup = self.compile_graph(Precision::F32)?;
        ssim.images.into_iter().try_for_each(|image| setup.write_random_input(image, identity))?;
        Ok(setup)
    }

    fn compile_graph(&self, precision: Precision) -> CliResult<BenchmarkSetup> {
        Ok(BenchmarkSetup {
            program: self.device.compile(&self.graph, precision)?,
            voxel_count: self.shape.voxel_count(),
            precision: self.device.resolve_precision(precision),
            model: None,
            named_tensors: Vec::new(),
        })
    }
}
