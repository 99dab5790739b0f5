//! Plug-and-play ADMM with a decreasing denoiser sigma. `docs/reconstruction.md` has the equations.

use pgdl_image::statistics::find_min_max;

use super::ReconstructOptions;
use super::conjugate_gradient::LeastSquaresSolver;
use super::data_term::DataTerm;
use super::fit_statistics::FitStatistics;
use super::frame_problem::FrameProblem;
use super::prior::{Contrast, DeviceDenoiser, NetworkChoice};
use super::schedule::{Artifact, ProblemScales, list_iterations};
use super::splitting::{SplittingState, UpdateWeights};
use super::validation::HeldOutSet;
use crate::backend::DeviceBuffer;
use crate::{Device, Result};

/// Relative to the typical eigenvalue. With less, rounding in `f32` would be amplified too far.
const MIN_DAMPING: f64 = 1e-6;
/// A step with this damping measures the misfit, and leaves the image as it is.
const MAX_DAMPING: f64 = 1e6;
/// A residual beyond this many sigmas has a linear cost.
const OUTLIER_THRESHOLD: f64 = 6.0;
/// A CT problem whose residual exceeds this many sigmas is solved again, with at most this multiple of
/// the residual as its sigma.
const MODEL_ERROR_THRESHOLD: f64 = 3.0;
const MODEL_ERROR_FACTOR: f64 = 1.5;

/// A solution, in the normalized units of its data term.
pub struct Solution {
    pub image: Vec<f32>,
    /// `y - A * image`.
    pub residual: Vec<f32>,
    /// The share of the network's estimate in `image`. The rest is the direct estimate.
    pub network_weight: f64,
}

/// The state of a solve.
struct Solver<'a> {
    device: &'a Device,
    problem: &'a FrameProblem,
    scales: ProblemScales<'a>,
    least_squares: LeastSquaresSolver,
    splitting: SplittingState,
    /// Passes an image from each program to the next.
    buffer: DeviceBuffer,
    network_weight: f64,
}

/// Solves `problem`, and calls `report_progress` with the completed fraction.
pub fn solve(
    device: &Device,
    problem: &FrameProblem,
    options: &ReconstructOptions,
    report_progress: &mut dyn FnMut(f64),
) -> Result<Solution> {
    let (data, sigma) = (&problem.data, problem.data.get_band_sigma());
    let solution = solve_with_sigma(device, problem, options, sigma, report_progress)?;
    // At a high SNR, edges that are sharper than a voxel cause ringing, which the lower bound turns into
    // a misfit. That error of the model is noise too.
    let misfit = data.compute_rms(&solution.residual);
    if problem.modality.get_artifact() == Artifact::Streaks
        && misfit > MODEL_ERROR_THRESHOLD * sigma
        && FitStatistics::new(&solution, data).is_poor()
    {
        drop(solution);
        let direct_misfit = data.compute_rms(&problem.solve_directly(device, 1.0)?.residual);
        let sigma = direct_misfit.min(MODEL_ERROR_FACTOR * misfit).max(sigma);
        return solve_with_sigma(device, problem, options, sigma, &mut |_| ());
    }
    Ok(solution)
}

fn solve_with_sigma(
    device: &Device,
    problem: &FrameProblem,
    options: &ReconstructOptions,
    noise_sigma: f64,
    report_progress: &mut dyn FnMut(f64),
) -> Result<Solution> {
    let FrameProblem { modality, data, prior } = problem;
    let (shape, strength) = (modality.image_shape(), options.strength);
    let held_out = HeldOutSet::new(data, |index| modality.is_held_out(index));
    let training_data = held_out.remove_from(data);
    let direct = modality.reconstruct_direct(device, &training_data, strength)?;
    let contrast = &Contrast::new(&direct, shape);
    if contrast.range == 0.0 {
        return Ok(Solution { network_weight: 1.0, ..problem.solve_directly(device, strength)? });
    }
    let mut solver = Solver {
        device,
        problem,
        scales: ProblemScales {
            contrast,
            noise_sigma,
            eigenvalue: modality.typical_eigenvalue(),
            measured_fraction: modality.compute_measured_fraction(data),
            strength,
        },
        least_squares: LeastSquaresSolver::new(
            device,
            &**modality,
            &training_data,
            contrast.compute_voxel_weights(prior),
        )?,
        splitting: SplittingState::new(device, shape)?,
        buffer: device.create_buffer(shape)?,
        network_weight: 1.0,
    };
    solver.buffer.write(&direct)?;
    drop((direct, training_data));
    solver.least_squares.set_image(&solver.buffer)?;
    let denoiser = DeviceDenoiser::new(
        device,
        &options.model,
        shape,
        prior,
        device.compute_default_memory_budget(),
    );
    solver.run_iterations(denoiser, &held_out, report_progress)?;
    solver.correct_misfit()?;
    solver.into_solution()
}

impl Solver<'_> {
    fn run_iterations(
        &mut self,
        mut denoiser: DeviceDenoiser,
        held_out: &HeldOutSet,
        report_progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let (FrameProblem { modality, prior, .. }, min_sigma) =
            (self.problem, self.scales.noise_sigma);
        let direct_errors = held_out.select_errors(&self.read_residual()?);
        let iterations = list_iterations(modality.get_artifact(), denoiser.is_volume());
        let (mut misfit, mut min_misfit) = (f64::MAX, f64::MAX);
        for (index, iteration) in iterations.iter().enumerate() {
            // A held-out measurement has a large residual until it has been fitted once.
            let threshold = if iterations[index.saturating_sub(1)].is_before_validation {
                f64::MAX
            } else {
                OUTLIER_THRESHOLD * misfit.max(self.scales.noise_sigma)
            };
            self.least_squares.run_steps(
                iteration.compute_damping(&self.scales),
                threshold,
                modality.cg_step_count(),
            )?;
            misfit = self.least_squares.read_misfit()?;
            // What no image explains is noise, whatever its estimate.
            min_misfit = min_misfit.min(misfit);
            self.scales.noise_sigma = min_sigma.max(min_misfit);

            self.least_squares.copy_image(&mut self.buffer)?;
            self.splitting.add_dual(&mut self.buffer)?;
            let sigma = iteration.compute_denoiser_sigma(&self.scales);
            for channel in 0..self.buffer.shape().channel_count {
                // An imaginary part has little structure.
                let network = if channel == 0 { iteration.network } else { NetworkChoice::Draft };
                denoiser.denoise_image(
                    &mut self.buffer,
                    self.scales.contrast.build_pass(prior, sigma, channel, index, network),
                )?;
            }
            let next = iterations.get(index + 1).unwrap_or(iteration);
            let weights = UpdateWeights {
                dual_weight: iteration.compute_dual_weight(next, &self.scales),
                momentum: iteration.momentum,
                mean_weight: iteration.mean_weight,
                // The real part of an MR image is non-negative wherever its phase estimate holds.
                is_clamped: prior.is_nonnegative
                    || modality.get_artifact() == Artifact::Ghosts
                        && iteration.is_before_validation,
            };
            self.splitting.update_variables(&mut self.buffer, weights)?;
            if iteration.is_before_validation && !next.is_before_validation {
                self.validate_estimate(held_out, &direct_errors)?;
            }
            if index + 1 < iterations.len() {
                self.least_squares.move_anchor(&self.buffer)?;
            }
            log::debug!("iteration {index}: denoiser sigma {sigma:.3e}, misfit {misfit:.3e}");
            report_progress((index + 1) as f64 / iterations.len() as f64);
        }
        Ok(())
    }

    /// Compares the data-consistent image and then the denoised one with the direct estimate, whose
    /// errors on `held_out` are `direct_errors`. Afterwards the solver has all measurements.
    fn validate_estimate(&mut self, held_out: &HeldOutSet, direct_errors: &[f32]) -> Result<()> {
        let select_weight = |solver: &mut Self| -> Result<f64> {
            Ok(HeldOutSet::select_network_weight(
                direct_errors,
                &held_out.select_errors(&solver.read_residual()?),
            ))
        };
        self.network_weight = select_weight(self)?;
        if self.network_weight < 1.0 {
            let mut denoised = self.device.create_buffer(self.buffer.shape())?;
            self.splitting.copy_mean(&mut denoised)?;
            self.least_squares.set_image(&denoised)?;
            self.network_weight = self.network_weight.max(select_weight(self)?);
        }
        self.least_squares.set_weights(&self.problem.data)
    }

    /// Sets the image to the mean of the last denoised images. Its misfit beyond the noise is the
    /// network's error, which the measurements then correct.
    fn correct_misfit(&mut self) -> Result<()> {
        let ProblemScales { noise_sigma, eigenvalue, .. } = self.scales;
        self.splitting.copy_mean(&mut self.buffer)?;
        self.least_squares.set_image(&self.buffer)?;
        self.least_squares.run_steps(MAX_DAMPING * eigenvalue, f64::MAX, 1)?;
        let excess = self.least_squares.read_misfit()?.powi(2) - noise_sigma.powi(2);
        if excess > 0.0 && self.scales.strength >= 1.0 {
            let damping = (noise_sigma.powi(2) / excess).max(MIN_DAMPING);
            // The smaller the damping, the slower the convergence.
            let step_count =
                self.problem.modality.cg_step_count() * if damping < 0.1 { 6 } else { 1 };
            self.least_squares.run_steps(damping * eigenvalue, f64::MAX, step_count)?;
        }
        Ok(())
    }

    /// Applies the lower bound and the safeguard's blend. `buffer` holds the image before its correction.
    fn into_solution(mut self) -> Result<Solution> {
        let (FrameProblem { modality, data, prior }, network_weight) =
            (self.problem, self.network_weight);
        let (mut image, mut is_modified) = (self.least_squares.read_image()?, network_weight < 1.0);
        if prior.is_nonnegative {
            // Clipping the correction on both sides keeps its noise from raising the background.
            for (value, mean) in image.iter_mut().zip(self.buffer.start_read()?.wait()?) {
                let clipped = value.min(2.0 * mean).max(0.0);
                (is_modified, *value) = (is_modified || clipped != *value, clipped);
            }
        }
        if network_weight < 1.0 {
            let direct = modality.reconstruct_direct(self.device, data, self.scales.strength)?;
            let lower_bound = if prior.is_nonnegative { 0.0 } else { f32::MIN };
            for (value, direct) in image.iter_mut().zip(direct) {
                *value = (direct + network_weight as f32 * (*value - direct)).max(lower_bound);
            }
        }
        if is_modified {
            self.buffer.write(&image)?;
            self.least_squares.set_image(&self.buffer)?;
        }
        if prior.photon_noise.is_some() {
            conserve_total_counts(&mut image, data, &self.read_residual()?);
            self.buffer.write(&image)?;
            self.least_squares.set_image(&self.buffer)?;
        }
        Ok(Solution { image, residual: self.read_residual()?, network_weight })
    }

    fn read_residual(&mut self) -> Result<Vec<f32>> {
        let mut residual = self.least_squares.read_residual()?;
        self.problem.data.clear_saturated_entries(&mut residual);
        Ok(residual)
    }
}

/// Scales `image` about its minimum, so that its `residual` sums to 0 as that of a maximum-likelihood
/// estimate does. The square root before the denoiser lowers the mean of few photons.
fn conserve_total_counts(image: &mut [f32], data: &DataTerm, residual: &[f32]) {
    let (min, _) = find_min_max(image.iter().copied());
    let [mut measured_sum, mut residual_sum] = [0.0; 2];
    for index in (0..residual.len()).filter(|&index| data.weights[index] > 0.0) {
        measured_sum += f64::from(data.values[index] - min);
        residual_sum += f64::from(residual[index]);
    }
    if measured_sum > residual_sum.max(0.0) {
        let factor = (measured_sum / (measured_sum - residual_sum)) as f32;
        image.iter_mut().for_each(|value| *value = min + factor * (*value - min));
    }
}
