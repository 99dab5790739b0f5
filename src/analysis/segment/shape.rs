//! Classifies a contour by fitting a ball, an ellipsoid and a box to it.

use std::f64::consts::FRAC_PI_6;

use glam::{DMat3, DQuat, DVec3};
use serde::Serialize;

use crate::analysis::coordinates::compute_principal_axes;
use crate::least_squares::{ParameterBounds, solve_least_squares};

/// In voxels: the root mean squared error of a predicted contour.
const CONTOUR_ERROR: f64 = 0.12;
/// The error that grows with the object, as a fraction of its radius.
const RELATIVE_TOLERANCE: f64 = 0.004;
/// The fraction of the points that must fit. The others may belong to an occluded object.
const INLIER_FRACTION: f64 = 0.7;
/// In radii. No box has a larger residual from its best ellipsoid.
const MAX_BOX_ELLIPSOID_RESIDUAL: f64 = 0.12;
/// The number of points for the box fit, which is repeated from several orientations.
const BOX_POINT_COUNT: usize = 160;
/// An ellipsoid whose shortest axis is at least this fraction of its longest counts as a ball.
const MIN_BALL_AXIS_RATIO: f64 = 0.965;

/// The class of an object's contour. In 3D, the first three mean a ball, an ellipsoid and a box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ShapeClass {
    Circular,
    Elliptical,
    Rectangular,
    Irregular,
}

/// Maps a point in a shape's own coordinates, and the shape's radii, to a signed distance.
type DistanceFunction = fn(DVec3, DVec3) -> f64;

fn compute_ellipsoid_distance(point: DVec3, radii: DVec3) -> f64 {
    let scaled = point / radii;
    let radius = scaled.length();
    (radius - 1.0) * radius / ((scaled / radii).length() + 1e-9)
}

fn compute_box_distance(point: DVec3, radii: DVec3) -> f64 {
    let excess = point.abs() - radii;
    excess.max(DVec3::ZERO).length() + excess.max_element().min(0.0)
}

/// Transforms `residual` so that its square is the Cauchy loss, which nearly ignores outliers.
fn apply_cauchy_loss(residual: f64) -> f64 {
    (residual * residual).ln_1p().sqrt().copysign(residual)
}

/// Points on the surface of an object, relative to its centroid and in units of its radius.
#[derive(Clone, Copy)]
pub struct Contour<'a> {
    pub points: &'a [DVec3],
    pub dimension_count: usize,
    /// The size of a voxel, in the units of `points`.
    pub voxel_length: f64,
}

struct ShapeFit {
    /// The root mean squared distance of the inliers from the shape.
    residual: f64,
    /// The shortest radius over the longest.
    axis_ratio: f64,
}

impl Contour<'_> {
    pub fn classify_shape(&self) -> ShapeClass {
        let Self { points, dimension_count, .. } = *self;
        if points.len() < 4 * dimension_count || dimension_count < 2 {
            return ShapeClass::Irregular;
        }
        let (_, axes) = compute_principal_axes(dimension_count, |row, column| {
            points.iter().map(|point| point[row] * point[column]).sum()
        });
        let ball = self.fit_shape(compute_ellipsoid_distance, axes, 1);
        let ellipsoid = self.fit_shape(compute_ellipsoid_distance, axes, dimension_count);
        let contour_error = self.compute_contour_error();
        let may_be_box = (0.5 * contour_error..MAX_BOX_ELLIPSOID_RESIDUAL + 2.0 * contour_error)
            .contains(&ellipsoid.residual);
        let box_residual = if may_be_box { self.fit_box(axes) } else { f64::MAX };
        if box_residual < ellipsoid.residual && self.is_within_tolerance(box_residual) {
            ShapeClass::Rectangular
        } else if self.is_within_tolerance(ball.residual)
            && ball.residual < ellipsoid.residual.hypot(0.7 * contour_error)
        {
            ShapeClass::Circular
        } else if !self.is_within_tolerance(ellipsoid.residual) {
            ShapeClass::Irregular
        } else if ellipsoid.axis_ratio > MIN_BALL_AXIS_RATIO {
            ShapeClass::Circular
        } else {
            ShapeClass::Elliptical
        }
    }

    fn compute_contour_error(&self) -> f64 {
        CONTOUR_ERROR * self.voxel_length
    }

    fn is_within_tolerance(&self, residual: f64) -> bool {
        residual < 1.3 * self.compute_contour_error() + RELATIVE_TOLERANCE
    }

    /// Returns the residual of the best box. A square has no principal `axes`, so the fit is
    /// repeated from rotated ones until it succeeds.
    fn fit_box(&self, axes: DMat3) -> f64 {
        let step = self.points.len().div_ceil(BOX_POINT_COUNT);
        let points: Vec<_> = self.points.iter().copied().step_by(step).collect();
        let (contour, mut residual) = (Contour { points: &points, ..*self }, f64::MAX);
        for index in 0..if self.dimension_count == 2 { 3 } else { 9 } {
            let angle = (index % 3) as f64 * FRAC_PI_6 + (index / 3) as f64 * FRAC_PI_6 / 2.0;
            let axes = axes * DMat3::from_axis_angle(DVec3::AXES[2 - index / 3], angle);
            residual = residual
                .min(contour.fit_shape(compute_box_distance, axes, self.dimension_count).residual);
            if self.is_within_tolerance(residual) {
                break;
            }
        }
        residual
    }

    /// Fits the center, the orientation and `radius_count` distinct radii, starting from `axes`.
    fn fit_shape(
        &self,
        compute_distance: DistanceFunction,
        axes: DMat3,
        radius_count: usize,
    ) -> ShapeFit {
        let Self { points, dimension_count, .. } = *self;
        let angle_count = if radius_count == 1 { 0 } else { 2 * dimension_count - 3 };
        let estimate_radius = |axis: usize| {
            let squares = points.iter().map(|point| point.dot(axes.col(axis)).powi(2));
            let radius =
                (squares.sum::<f64>() * dimension_count as f64 / points.len() as f64).sqrt();
            if radius_count == 1 { 1.0 } else { (0.9 * radius).clamp(0.1, 6.0) }
        };
        let bounds: Vec<ParameterBounds> = (0..radius_count)
            .map(|axis| [0.1, estimate_radius(axis), 6.0])
            .chain(vec![[-3.0, 0.0, 3.0]; dimension_count + angle_count])
            .collect();
        // The robust loss limits the influence of stray points, as where another object touches.
        let loss_scale = 1.5 * self.compute_contour_error() + RELATIVE_TOLERANCE;
        let compute_distances = |parameters: &[f64]| {
            let (mut radii, mut center, mut rotation) =
                (DVec3::splat(1e3), DVec3::ZERO, DVec3::ZERO);
            for axis in 0..dimension_count {
                (radii[axis], center[axis]) =
                    (parameters[axis % radius_count], parameters[radius_count + axis]);
            }
            for (index, &angle) in parameters[radius_count + dimension_count..].iter().enumerate() {
                rotation[2 - index] = angle;
            }
            let inverse_rotation =
                (axes * DMat3::from_quat(DQuat::from_scaled_axis(rotation))).transpose();
            points
                .iter()
                .map(move |point| compute_distance(inverse_rotation * (point - center), radii))
        };
        let fit = solve_least_squares(&bounds, |parameters| {
            compute_distances(parameters)
                .map(|distance| apply_cauchy_loss(distance / loss_scale))
                .collect()
        });
        let mut squares: Vec<f64> =
            compute_distances(&fit.parameters).map(|distance| distance * distance).collect();
        let inlier_count = (INLIER_FRACTION * squares.len() as f64) as usize;
        let (inliers, ..) = squares.select_nth_unstable_by(inlier_count, f64::total_cmp);
        let radii = fit.parameters[..radius_count].iter().copied();
        ShapeFit {
            residual: (inliers.iter().sum::<f64>() / inlier_count as f64).sqrt(),
            axis_ratio: radii.clone().fold(f64::MAX, f64::min) / radii.fold(0.0, f64::max),
        }
    }
}
