//! A Levenberg-Marquardt solver for small nonlinear least-squares problems with box constraints.

use nalgebra::{DMatrix, DVector};

const MAX_ITERATION_COUNT: usize = 40;
const FINITE_DIFFERENCE_STEP: f64 = 1e-5;

/// The solution of a least-squares problem.
#[derive(Clone, Debug)]
pub struct LeastSquaresFit {
    pub parameters: Vec<f64>,
    /// The sum of the squared residuals at `parameters`.
    pub cost: f64,
}

/// A parameter's lower bound, initial value and upper bound.
pub type ParameterBounds = [f64; 3];

/// A least-squares problem, linearized at some parameters with Jacobian `J` and residuals `r`.
pub struct NormalEquations {
    /// The transpose of `J` times `J`.
    pub matrix: DMatrix<f64>,
    /// The transpose of `J` times `r`.
    pub gradient: DVector<f64>,
}

/// Minimizes the sum of squared residuals within `bounds`, using a forward-difference Jacobian.
/// The difference step is fixed, so each parameter must be of order 1.
pub fn solve_least_squares(
    bounds: &[ParameterBounds],
    compute_residuals: impl Fn(&[f64]) -> Vec<f64>,
) -> LeastSquaresFit {
    let evaluate_model = |parameters: &[f64]| {
        let residuals = compute_residuals(parameters);
        (residuals.iter().map(|residual| residual * residual).sum(), residuals)
    };
    let linearize_model = |parameters: &[f64], residuals: &Vec<f64>| {
        let mut jacobian = DMatrix::zeros(residuals.len(), parameters.len());
        for (index, mut column) in jacobian.column_iter_mut().enumerate() {
            let mut perturbed = parameters.to_vec();
            perturbed[index] += FINITE_DIFFERENCE_STEP;
            let differences =
                compute_residuals(&perturbed).into_iter().zip(residuals).map(|(a, b)| a - b);
            column.iter_mut().zip(differences).for_each(|(derivative, difference)| {
                *derivative = difference / FINITE_DIFFERENCE_STEP
            });
        }
        NormalEquations {
            matrix: compute_gram_matrix(&jacobian),
            gradient: jacobian.tr_mul(&DVector::from_column_slice(residuals)),
        }
    };
    run_levenberg_marquardt(bounds, evaluate_model, linearize_model, 1e-3).0
}

/// Minimizes a sum of squared residuals within `bounds`. Returns the fit and its evaluation.
///
/// `evaluate_model` maps parameters to their cost and to an evaluation, such as the residuals, which
/// `linearize_model` receives with them. Iteration stops when the relative decrease of the cost is
/// at most `tolerance`.
pub fn run_levenberg_marquardt<Evaluation>(
    bounds: &[ParameterBounds],
    evaluate_model: impl Fn(&[f64]) -> (f64, Evaluation),
    linearize_model: impl Fn(&[f64], &Evaluation) -> NormalEquations,
    tolerance: f64,
) -> (LeastSquaresFit, Evaluation) {
    let mut parameters: Vec<f64> = bounds.iter().map(|&[_, initial, _]| initial).collect();
    let ((mut cost, mut evaluation), mut damping) = (evaluate_model(&parameters), 1e-2);
    for _ in 0..MAX_ITERATION_COUNT {
        let NormalEquations { mut matrix, mut gradient } =
            linearize_model(&parameters, &evaluation);
        // Parameters whose bound is active are held fixed.
        for (index, (&value, &[lower, _, upper])) in parameters.iter().zip(bounds).enumerate() {
            if gradient[index] > 0.0 && value <= lower || gradient[index] < 0.0 && value >= upper {
                matrix.fill_row(index, 0.0);
                matrix.fill_column(index, 0.0);
                gradient[index] = 0.0;
            }
        }
        let previous_cost = cost;
        while damping < 1e6 {
            let mut damped_matrix = matrix.clone();
            damped_matrix
                .set_diagonal(&matrix.diagonal().map(|entry| entry + damping * (entry + 1e-3)));
            // With little damping, rounding errors can make the matrix indefinite.
            if let Some(factorization) = damped_matrix.cholesky() {
                let steps = factorization.solve(&gradient);
                let trial_parameters: Vec<f64> = (steps.iter().zip(&parameters).zip(bounds))
                    .map(|((step, value), &[lower, _, upper])| (value - step).clamp(lower, upper))
                    .collect();
                let trial = evaluate_model(&trial_parameters);
                if trial.0 < cost {
                    (parameters, (cost, evaluation)) = (trial_parameters, trial);
                    damping /= 5.0;
                    break;
                }
            }
            damping *= 10.0;
        }
        if cost >= previous_cost * (1.0 - tolerance) {
            break;
        }
    }
    (LeastSquaresFit { parameters, cost }, evaluation)
}

/// Computes the inner product of each pair of columns of `matrix`.
pub fn compute_gram_matrix(matrix: &DMatrix<f64>) -> DMatrix<f64> {
    // Unlike `tr_mul`, a plain product takes the blocked SIMD path.
    matrix.transpose() * matrix
}

/// Transforms `residual` so that its square is the soft L1 loss, which grows only linearly beyond 1
/// and so down-weights outliers.
pub fn apply_soft_l1_loss(residual: f64) -> f64 {
    (2.0 * ((residual * residual + 1.0).sqrt() - 1.0)).sqrt().copysign(residual)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solver_fits_exponential_decay_and_respects_bounds() {
        let compute_residuals = |parameters: &[f64]| {
            (0..20)
                .map(f64::from)
                .map(|t| parameters[0] * (-parameters[1] * t).exp() - 3.0 * (-0.4 * t).exp())
                .collect()
        };
        let fit = solve_least_squares(&[[0.0, 1.0, 10.0], [0.0, 2.0, 10.0]], compute_residuals);
        assert!(
            (fit.parameters[0] - 3.0).abs() < 1e-4 && (fit.parameters[1] - 0.4).abs() < 1e-4,
            "{fit:?}"
        );
        let bounded_fit =
            solve_least_squares(&[[0.0, 1.0, 2.0], [0.0, 2.0, 10.0]], compute_residuals);
        assert!(
            bounded_fit.parameters[0] == 2.0 && (0.25..0.35).contains(&bounded_fit.parameters[1]),
            "{bounded_fit:?}"
        );
    }
}
