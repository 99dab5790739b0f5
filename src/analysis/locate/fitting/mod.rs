//! The decomposition of a frame into Gaussian components, by matching pursuit and backfitting.

mod gaussian;
mod grouping;
mod measurement;
mod mixture;
mod pursuit;
mod samples;
mod selection;
mod window;

use rayon::prelude::*;

pub use self::gaussian::Gaussian;
use self::grouping::{build_groups, schedule_batches};
pub use self::measurement::MeasuredComponent;
use self::mixture::Mixture;
pub use self::mixture::{QUADRATIC_TERM_COUNTS, evaluate_monomials};
use self::selection::ModelSelector;
use self::window::{Window, compute_window_box};
use super::correlation::NoiseCorrelation;
use super::geometry::FrameGeometry;

/// The smallest standard deviation of a component, in local units.
const MIN_WIDTH: f64 = 0.4;
/// The largest ratio of a component's standard deviations.
const MAX_ELONGATION: f64 = 6.0;
/// The radius of a component in its standard deviations, beyond which it is below the rounding error
/// of its peak.
const SUPPORT_RADIUS: f64 = 5.5;
/// A group has converged if a fit lowers its chi-square by less than this, plus this fraction of
/// its lack of fit.
const CONVERGED_COST_DECREASE: f64 = 2.0;
const CONVERGED_EXCESS_FRACTION: f64 = 0.2;

/// The terms that are fitted to each window in addition to its Gaussians.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Baseline {
    Zero,
    Constant,
    /// A quadratic polynomial if the window spans most of the frame, and otherwise a constant.
    Quadratic,
}

/// What [`Decomposition::refit_components`] may change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refinement {
    /// The parameters. Unsupported components are removed.
    Parameters,
    /// Also the number and the shapes of the components.
    Structure,
}

/// A Gaussian that has been subtracted from the residual.
#[derive(Clone, Copy)]
pub struct Component {
    pub gaussian: Gaussian,
    is_converged: bool,
}

/// A frame as the sum of a background, Gaussian components and a residual. Invalid voxels are NaN.
pub struct Decomposition<'a> {
    pub geometry: &'a FrameGeometry,
    /// The frame minus its background.
    pub corrected: Vec<f32>,
    /// `corrected` minus the components.
    pub residual: Vec<f32>,
    /// The reciprocal of each voxel's noise standard deviation.
    pub inverse_sigmas: Vec<f32>,
    pub correlation: NoiseCorrelation,
    /// The fraction of the noise variance that is certainly not fine-scale signal.
    pub white_fraction: f64,
    pub baseline: Baseline,
    /// The largest width of a component, in local units.
    pub max_width: f64,
    pub components: Vec<Component>,
}

impl<'a> Decomposition<'a> {
    /// Starts without components, and with white noise of standard deviation 1.
    pub fn new(
        geometry: &'a FrameGeometry,
        corrected: Vec<f32>,
        baseline: Baseline,
        max_width: f64,
    ) -> Self {
        Self {
            geometry,
            residual: corrected.clone(),
            inverse_sigmas: vec![1.0; corrected.len()],
            corrected,
            correlation: NoiseCorrelation::default(),
            white_fraction: 1.0,
            baseline,
            max_width,
            components: Vec::new(),
        }
    }

    /// Computes the factor by which correlation raises the variance of a filter of `width`.
    pub fn compute_variance_inflation(&self, width: f64) -> f64 {
        self.correlation.compute_variance_inflation(width, self.geometry)
    }

    /// Adds `values` to the background.
    pub fn add_background(&mut self, values: &[f32]) {
        for target in [&mut self.corrected, &mut self.residual] {
            target.iter_mut().zip(values).for_each(|(target, value)| *target -= value);
        }
    }

    /// Removes the components whose entry in `is_retained` is false. Returns their number.
    pub fn retain_components(&mut self, is_retained: &[bool]) -> usize {
        for (component, &is_retained) in
            std::mem::take(&mut self.components).into_iter().zip(is_retained)
        {
            match is_retained {
                true => self.components.push(component),
                false => self.add_to_residual(&component.gaussian, 1.0),
            }
        }
        is_retained.len() - self.components.len()
    }

    /// Makes the next [`Self::refit_components`] fit the components from `first_index` on.
    pub fn reset_convergence(&mut self, first_index: usize) {
        self.components
            .iter_mut()
            .skip(first_index)
            .for_each(|component| component.is_converged = false);
    }

    /// Refits each group that has not converged to the frame minus all other components, in up to
    /// `sweep_count` Gauss-Seidel sweeps.
    pub fn refit_components(&mut self, refinement: Refinement, sweep_count: usize) {
        for _ in 0..sweep_count {
            if self.components.iter().all(|component| component.is_converged) {
                return;
            }
            let mut groups = self.list_groups();
            let is_converged =
                |group: &mut Vec<Component>| group.iter().all(|member| member.is_converged);
            self.components = groups.extract_if(.., is_converged).flatten().collect();
            let groups = groups.iter().map(|group| list_gaussians(group));
            let geometry = self.geometry;
            for batch in
                schedule_batches(groups, geometry.grid, |group| compute_window_box(group, geometry))
            {
                let results: Vec<_> =
                    batch.par_iter().map(|group| self.refit_group(group, refinement)).collect();
                batch.iter().flatten().for_each(|gaussian| self.add_to_residual(gaussian, 1.0));
                results
                    .into_iter()
                    .flatten()
                    .for_each(|component| self.insert_component(component));
            }
        }
    }

    fn refit_group(&self, group: &[Gaussian], refinement: Refinement) -> Vec<Component> {
        let window = Window::from_components(self, group);
        let selector = ModelSelector { decomposition: self, window: &window };
        let mut mixture = Mixture::fit(group, &window);
        let initial_cost = mixture.initial_cost;
        mixture = selector.prune_mixture(mixture);
        if refinement == Refinement::Structure {
            mixture = selector.select_model(mixture);
        }
        let excess_cost = (mixture.cost - window.samples.len() as f64).max(0.0);
        let is_converged = mixture.gaussians.len() == group.len()
            && initial_cost - mixture.cost
                < CONVERGED_COST_DECREASE + CONVERGED_EXCESS_FRACTION * excess_cost;
        mixture.gaussians.into_iter().map(|gaussian| Component { gaussian, is_converged }).collect()
    }

    fn list_groups(&self) -> Vec<Vec<Component>> {
        let gather_members =
            |group: Vec<usize>| group.iter().map(|&index| self.components[index]).collect();
        build_groups(&list_gaussians(&self.components)).into_iter().map(gather_members).collect()
    }

    /// Returns whether `gaussian` lies in the frame, and its shape is within the limits.
    fn is_plausible(&self, gaussian: &Gaussian) -> bool {
        let axes = gaussian.compute_principal_axes();
        self.geometry.contains_point(gaussian.center)
            && gaussian.compute_width() < self.max_width
            && axes.max_width < MAX_ELONGATION * axes.min_width.max(1.0)
    }

    fn insert_component(&mut self, component: Component) {
        self.add_to_residual(&component.gaussian, -1.0);
        self.components.push(component);
    }

    fn add_to_residual(&mut self, gaussian: &Gaussian, factor: f64) {
        let amplitude = factor * gaussian.amplitude;
        gaussian.visit_voxels(SUPPORT_RADIUS, self.geometry, |index, profile| {
            self.residual[index] += (amplitude * profile) as f32;
        });
    }
}

fn list_gaussians(components: &[Component]) -> Vec<Gaussian> {
    components.iter().map(|component| component.gaussian).collect()
}
