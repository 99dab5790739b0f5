//! Tests of the properties that the solver requires of every operator, and of its parts.

use std::f64::consts::TAU;

use num_complex::{Complex32, Complex64};
use safetensors::SafeTensors;

use super::fourier::add_centered_fft;
use super::operator::{compute_dot_product, run_graph, sample_normal_values};
use super::prior::{DenoisingPass, DeviceDenoiser, NetworkChoice};
use super::validation::HeldOutSet;
use super::*;
use crate::graph::Shape;
use crate::io::ComplexImage;
use crate::{DeviceChoice, Grid};

/// Builds an image by applying `transform` to standard normal samples.
fn build_random_image(grid: Grid, transform: impl Fn(f32) -> f32) -> Image {
    let samples = sample_normal_values(grid.voxel_count(), 1);
    Image::new(grid, samples.into_iter().map(transform).collect()).unwrap()
}

/// Builds a random trajectory of 300 samples that fills `grid`, and returns it with its (z, y, x).
fn build_random_trajectory(grid: Grid) -> (Trajectory, Vec<[f32; 3]>) {
    let values = sample_normal_values(900, 4);
    let to_frequencies = |values: &[f32; 3]| {
        [2, 1, 0].map(|axis| (3.0 * values[axis]).sin() * (grid.sizes()[axis] / 2) as f32)
    };
    let frequencies: Vec<[f32; 3]> = values.as_chunks().0.iter().map(to_frequencies).collect();
    let coordinates = Image::new(Grid::plane(3, 300), frequencies.concat()).unwrap();
    (Trajectory::new(&coordinates, Some(grid)).unwrap(), frequencies)
}

fn build_non_cartesian_problem(trajectory: &Trajectory) -> Result<Problem<'static>> {
    let part = build_random_image(Grid::plane(300, 1), |value| value);
    Problem::mri_non_cartesian(&ComplexImage::new(part.clone(), &part).unwrap(), trajectory, None)
}

/// Asserts on each of `devices` that the adjoint is exact, and that the preconditioner is symmetric
/// and positive.
#[track_caller]
fn assert_operator_properties(devices: &[Device], problem: Result<Problem>) {
    let operator = (problem.unwrap().build_frame)(&Device::cpu(), 0, Some(0.1)).unwrap().modality;
    let shape = operator.image_shape();
    for device in devices {
        let error = measure_adjoint_error(device, &*operator).unwrap();
        assert!(error < 1e-6, "{shape} on {}: {error}", device.name());
    }
    let [x, y] = [2, 3].map(|seed| sample_normal_values(shape.element_count(), seed));
    let [preconditioned_x, preconditioned_y] = [&x, &y].map(|values| {
        run_graph(&Device::cpu(), shape, values, |graph, image| {
            let damping = graph.map_to_shape(0.1, Shape::SCALAR);
            operator.add_preconditioner(graph, image, damping)
        })
        .unwrap()
    });
    let asymmetry =
        compute_dot_product(&preconditioned_x, &y) - compute_dot_product(&x, &preconditioned_y);
    let energy = compute_dot_product(&preconditioned_x, &x);
    assert!(energy > 0.0 && asymmetry.abs() < 1e-5 * energy, "{shape}");
}

#[test]
fn adjoints_are_exact_and_preconditioners_are_symmetric() {
    let choices = [DeviceChoice::Cpu, DeviceChoice::Gpu, DeviceChoice::Reference];
    let devices = choices.map(|choice| Device::open(&choice).unwrap());
    for grid in [Grid::plane(18, 18), Grid::volume(13, 13, 9)] {
        let image = build_random_image(grid, |value| value + 5.0);
        let psf_grid = grid.sizes().map(|size| size.min(4)).into();
        let asymmetric_psf =
            Psf::Sampled(build_random_image(psf_grid, |value| value.abs() + 9.0).into());
        assert_operator_properties(&devices, Problem::deblur(&image, &asymmetric_psf));

        let acquisition = MriAcquisition { acceleration: 2.0, coil_count: 3, sigma: 0.1, seed: 1 };
        let (kspace, maps) = simulate_kspace(&image, acquisition).unwrap();
        assert_operator_properties(&devices, Problem::mri(&kspace, maps.as_ref()));
        assert_operator_properties(
            &devices,
            build_non_cartesian_problem(&build_random_trajectory(grid).0),
        );

        let angles = Angles::List(vec![0.0, 31.0, 45.0, 90.0, 200.0, -7.0]);
        let sinogram = project(&Device::cpu(), &within_circle(&image).unwrap(), &angles).unwrap();
        let distances =
            BeamDistances { source_distance: 20.0, detector_distance: 30.0, pitch: 2.0 };
        let layout = Some(if grid.depth > 1 { "sda" } else { "da" }.parse().unwrap());
        for (beam, size) in [
            (Beam::Parallel, Some([9, 6])),
            (Beam::Fan(distances), None),
            (Beam::Cone(distances), None),
        ] {
            let (angles, layout) = (angles.clone(), layout.clone());
            let scanner =
                Scanner { angles, size, layout, beam, center: Some(6.3), ..Scanner::default() };
            assert_operator_properties(&devices, Problem::ct(&sinogram, &scanner));
        }
    }
}

#[test]
fn centered_fft_matches_numpy() {
    let bytes = include_bytes!("../../tests/fixtures/operators.safetensors");
    let arrays = SafeTensors::deserialize(bytes).unwrap();
    for case in ["odd", "even", "volume"] {
        let [(values, grid), (expected, _)] = ["image", "kspace"].map(|array_name| {
            let array = arrays.tensor(&format!("mri.{case}.{array_name}")).unwrap();
            let components: Vec<f32> = bytemuck::pod_collect_to_vec(array.data());
            let (real, imaginary) = components.split_at(components.len() / 2);
            let values = real.iter().zip(imaginary).flat_map(|(&re, &im)| [re, im]);
            let get_size = |axis| array.shape()[1..].iter().rev().nth(axis).copied().unwrap_or(1);
            (values.collect::<Vec<_>>(), Grid::from([0, 1, 2].map(get_size)))
        });
        let actual = run_graph(&Device::cpu(), Shape::new(1, grid, 2), &values, |graph, image| {
            add_centered_fft(graph, image, [grid; 2], false)
        });
        assert!(actual.unwrap().iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{case}");
    }
}

#[test]
fn nufft_matches_direct_fourier_sum() {
    for grid in [Grid::plane(32, 21), Grid::volume(12, 9, 10)] {
        let nufft = build_random_trajectory(grid).0.build_nufft();
        let image = sample_normal_values(2 * grid.voxel_count(), 5);
        let actual = run_graph(&Device::cpu(), Shape::new(1, grid, 2), &image, |graph, image| {
            nufft.add_forward(graph, image)
        })
        .unwrap();
        let compute_sum = |frequency: &[f32; 3]| {
            let terms =
                grid.iter_positions().zip(image.as_chunks().0).map(|(position, &[re, im])| {
                    let compute_turns = |axis: usize| {
                        let size = grid.sizes()[axis];
                        f64::from(frequency[axis]) * (position[axis] as f64 - (size / 2) as f64)
                            / size as f64
                    };
                    Complex64::new(re.into(), im.into())
                        * Complex64::cis(-TAU * (0..3).map(compute_turns).sum::<f64>())
                });
            terms.sum::<Complex64>() / (grid.voxel_count() as f64).sqrt()
        };
        let pairs = nufft
            .frequencies
            .iter()
            .map(compute_sum)
            .zip(bytemuck::cast_slice::<_, Complex32>(&actual));
        let (error, energy) = pairs.fold((0.0, 0.0), |(error, energy), (expected, actual)| {
            (
                error + (expected - Complex64::new(actual.re.into(), actual.im.into())).norm_sqr(),
                energy + expected.norm_sqr(),
            )
        });
        let relative_error = f64::sqrt(error / energy);
        println!("NUFFT on {grid}: relative error {relative_error:.1e}");
        assert!(relative_error < 3e-4, "{grid}: {relative_error}");
    }
}

#[test]
fn tiled_prior_equals_untiled_prior_and_changes_only_its_channel() {
    let (device, model, shape) =
        (Device::cpu(), ModelChoice::General, Shape::new(1, Grid::volume(19, 230, 9), 2));
    let values = sample_normal_values(shape.element_count(), 6);
    for iteration in [0, 4, 5, 6] {
        let [untiled, tiled] = [usize::MAX / 2, 4 << 20].map(|budget_bytes| {
            let mut buffer = device.create_buffer(shape).unwrap();
            buffer.write(&values).unwrap();
            let pass = DenoisingPass {
                channel: 1,
                iteration,
                network: NetworkChoice::Draft,
                sigma: 1.0,
                center: 0.0,
                knee: 50.0,
            };
            DeviceDenoiser::new(&device, &model, shape, &Prior::default(), budget_bytes)
                .denoise_image(&mut buffer, pass)
                .unwrap();
            buffer.start_read().unwrap().wait().unwrap()
        });
        assert!(
            untiled.iter().zip(&tiled).all(|(a, b)| (a - b).abs() < 0.02),
            "iteration {iteration}"
        );
        assert!(tiled.iter().zip(&values).step_by(2).all(|(a, b)| a == b));
        let energy: f32 = tiled.iter().skip(1).step_by(2).map(|value| value * value).sum();
        assert!(energy < 0.05 * shape.voxel_count() as f32, "iteration {iteration}: {energy}");
    }
}

#[test]
fn safeguard_blends_only_an_estimate_that_predicts_worse() {
    let [noise, direct_bias, network_bias] = [7, 8, 9].map(|seed| sample_normal_values(4000, seed));
    let add_bias = |bias: &[f32], scale: f32| -> Vec<f32> {
        noise.iter().zip(bias).map(|(a, b)| a + scale * b).collect()
    };
    let select_weight = |scale| {
        HeldOutSet::select_network_weight(
            &add_bias(&direct_bias, 0.5),
            &add_bias(&network_bias, scale),
        )
    };
    assert_eq!([0.2, 0.5].map(select_weight), [1.0; 2]);
    // Independent errors blend by their inverse variances.
    assert!((select_weight(1.0) - 0.2).abs() < 0.04);
    assert_eq!(HeldOutSet::select_network_weight(&[], &[]), 1.0);
}
