//! The data-consistency step: damped, weighted least squares by preconditioned conjugate gradients.

use std::sync::Arc;

use super::data_term::DataTerm;
use super::operator::LinearOperator;
use crate::backend::{DeviceBuffer, Program};
use crate::graph::{Axis, Expr, Graph, Shape, Tensor};
use crate::{Device, Precision, Result};

/// Minimizes `rᵀ W r + damping * ‖x - anchor‖²` over the image `x`, where `r = y - Ax`. One run of its
/// program is one step, and all vectors stay on the device.
pub struct LeastSquaresSolver {
    program: Program,
    image: Tensor,
    residual: Tensor,
    weights: Tensor,
    anchor: Tensor,
    /// The damping, the outlier threshold, and whether the direction is conjugated to the previous one.
    parameters: Tensor,
    /// `rᵀ W r` after the step.
    cost: Tensor,
    measurement_count: usize,
    translation: Translation,
}

/// A program that moves the image by `anchor - origin`, or by its part in the null space, updates the
/// residual, and makes the anchor the next origin.
struct Translation {
    program: Program,
    anchor: Tensor,
    origin: Tensor,
    image: Tensor,
    residual: Tensor,
    /// 1 to move by the whole difference, or 0.
    is_whole: Tensor,
    has_null_space_part: bool,
    /// These carry the image and the residual between the programs.
    buffers: [DeviceBuffer; 2],
}

impl Translation {
    fn new(device: &Device, operator: &dyn LinearOperator) -> Result<Self> {
        let (graph, shape) = (&mut Graph::default(), operator.image_shape());
        let [anchor, origin, image] = [(); 3].map(|()| graph.input(shape));
        let (is_whole, difference) = (graph.input(Shape::SCALAR), graph.map(anchor - origin));
        let part = operator.add_null_space_part(graph, difference);
        let change =
            part.map_or(difference, |part| graph.map(Expr::from(part).lerp(difference, is_whole)));
        let projected = operator.add_forward(graph, change);
        let residual = graph.input(projected.shape());
        graph.update(residual, residual - projected);
        graph.update(image, image + change);
        graph.update(origin, anchor);
        let buffers = [device.create_buffer(shape)?, device.create_buffer(residual.shape())?];
        Ok(Self {
            program: device.compile(graph, Precision::F32)?,
            anchor,
            origin,
            image,
            residual,
            is_whole,
            has_null_space_part: part.is_some(),
            buffers,
        })
    }
}

impl LeastSquaresSolver {
    /// Starts at an image of zeros. `voxel_weights` multiply the damping of each voxel.
    pub fn new(
        device: &Device,
        operator: &dyn LinearOperator,
        data: &DataTerm,
        voxel_weights: Option<Arc<[f32]>>,
    ) -> Result<Self> {
        let (image_shape, measurement_shape) =
            (operator.image_shape(), operator.compute_measurement_shape());
        let graph = &mut Graph::default();
        let [image, anchor, direction] = [(); 3].map(|()| graph.input(image_shape));
        let [residual, weights] = [(); 2].map(|()| graph.input(measurement_shape));
        let [parameters, previous_norm] = [3, 1].map(|count| graph.input(Shape::matrix(count, 1)));
        let [damping, outlier_threshold, is_continuation] =
            [0, 1, 2].map(|index| graph.slice(parameters, Axis::X, index..index + 1));
        let voxel_weights = voxel_weights
            .map_or(1.0.into(), |weights| Expr::from(graph.constant(image_shape, &weights)));

        // Iteratively reweighted least squares for Huber's loss.
        let squared_ratio =
            Expr::from(residual).square() * weights / (outlier_threshold * outlier_threshold);
        let mut robust_weights = weights / squared_ratio.max(1.0).sqrt();
        if let Some(mask) = &data.saturation_mask {
            let is_exceeded =
                Expr::from(graph.constant(measurement_shape, mask)).gate(residual * -1.0);
            robust_weights = robust_weights * (Expr::from(1.0) - is_exceeded);
        }
        let robust_weights = graph.map(robust_weights);
        let weighted_residual = data.add_weighted(graph, residual, robust_weights);
        let descent = operator.add_adjoint(graph, weighted_residual)
            + (anchor - image) * damping * voxel_weights.clone();
        let descent = graph.map(descent);
        let scaled = graph.map(descent / voxel_weights.clone().sqrt());
        let preconditioned =
            operator.add_preconditioner(graph, scaled, damping) / voxel_weights.clone().sqrt();
        let preconditioned = graph.map(preconditioned);
        let norm = graph.sum(descent * preconditioned, Shape::SCALAR);
        let divide = |numerator: Expr, denominator: Expr| numerator / denominator.max(1e-30);
        let conjugation = graph.map(divide(norm * is_continuation, previous_norm.into()));
        let next_direction = graph.map(preconditioned + direction * conjugation);

        let projected = operator.add_forward(graph, next_direction);
        let weighted_projection = data.add_weighted(graph, projected, robust_weights);
        let [slope, data_curvature, squared_length] = [
            descent * next_direction,
            projected * weighted_projection,
            next_direction * next_direction * voxel_weights,
        ]
        .map(|terms| graph.sum(terms, Shape::SCALAR));
        let step = graph.map(divide(slope.into(), data_curvature + squared_length * damping));
        let cost = graph.sum(
            (residual - projected * step) * (weighted_residual - weighted_projection * step),
            Shape::SCALAR,
        );
        graph.output(cost);
        graph.update(image, image + next_direction * step);
        graph.update(residual, residual - projected * step);
        graph.update(direction, next_direction);
        graph.update(previous_norm, norm);

        let program = device.compile(graph, Precision::F32)?;
        let translation = Translation::new(device, operator)?;
        let mut solver = Self {
            program,
            image,
            residual,
            weights,
            anchor,
            parameters,
            cost,
            measurement_count: 0,
            translation,
        };
        solver.program.write(residual, &data.values)?;
        solver.set_weights(data)?;
        Ok(solver)
    }

    /// Replaces the weights by those of `data`.
    pub fn set_weights(&mut self, data: &DataTerm) -> Result<()> {
        self.measurement_count = data.count_measurements();
        Ok(self.program.write(self.weights, &data.weights)?)
    }

    /// Replaces the anchor, and moves the image along with it in the null space.
    pub fn move_anchor(&mut self, anchor: &DeviceBuffer) -> Result<()> {
        match self.translation.has_null_space_part {
            true => self.translate_image(anchor, false),
            false => Ok(self.program.copy_from_buffer(self.anchor, anchor)?),
        }
    }

    fn translate_image(&mut self, anchor: &DeviceBuffer, is_whole: bool) -> Result<()> {
        self.translation.program.write(self.translation.is_whole, &[is_whole.into()])?;
        let Translation { program, buffers, anchor: input, image, residual, .. } =
            &mut self.translation;
        let pairs = [[self.image, *image], [self.residual, *residual]];
        for ([own, other], buffer) in pairs.into_iter().zip(&mut *buffers) {
            self.program.copy_to_buffer(own, buffer)?;
            program.copy_from_buffer(other, buffer)?;
        }
        program.copy_from_buffer(*input, anchor)?;
        program.run()?;
        for ([own, other], buffer) in pairs.into_iter().zip(buffers) {
            program.copy_to_buffer(other, buffer)?;
            self.program.copy_from_buffer(own, buffer)?;
        }
        Ok(self.program.copy_from_buffer(self.anchor, anchor)?)
    }

    /// Replaces both the image and the anchor by `image`.
    pub fn set_image(&mut self, image: &DeviceBuffer) -> Result<()> {
        let Translation { program, origin, buffers: [buffer, _], .. } = &mut self.translation;
        self.program.copy_to_buffer(self.image, buffer)?;
        program.copy_from_buffer(*origin, buffer)?;
        self.translate_image(image, true)
    }

    /// Runs `step_count` steps. A weighted residual beyond `outlier_threshold` has a linear cost.
    pub fn run_steps(
        &mut self,
        damping: f64,
        outlier_threshold: f64,
        step_count: usize,
    ) -> Result<()> {
        for step in 0..step_count {
            let parameters =
                [damping as f32, outlier_threshold.clamp(1e-9, 1e9) as f32, (step > 0).into()];
            self.program.write(self.parameters, &parameters)?;
            self.program.run()?;
        }
        Ok(())
    }

    pub fn copy_image(&mut self, destination: &mut DeviceBuffer) -> Result<()> {
        Ok(self.program.copy_to_buffer(self.image, destination)?)
    }

    pub fn read_image(&mut self) -> Result<Vec<f32>> {
        Ok(self.program.read(self.image)?)
    }

    pub fn read_residual(&mut self) -> Result<Vec<f32>> {
        Ok(self.program.read(self.residual)?)
    }

    /// Reads the RMS of the weighted residual after the last step.
    pub fn read_misfit(&mut self) -> Result<f64> {
        let cost = f64::from(self.program.read(self.cost)?[0]);
        Ok((cost.max(0.0) / self.measurement_count as f64).sqrt())
    }
}
