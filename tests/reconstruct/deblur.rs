//! Tests of deconvolution under real noise, and of measured and computed PSFs.

use pgdl::reconstruct::Objective;

use super::*;

const GRID: Grid = Grid::plane(128, 128);

/// Returns the kernel that `psf` becomes for an image on `grid`.
fn build_kernel(grid: Grid, psf: &Psf) -> Result<Image> {
    Ok(convolve_with_psf(&Image::new(grid, vec![0.0; grid.voxel_count()])?, psf)?.1)
}

/// Measures the full width at half maximum of `kernel` along `axis`, through its center.
fn measure_fwhm(kernel: &Image, axis: usize) -> f32 {
    let (grid, center) = (kernel.grid(), kernel.grid().sizes().map(|size| size / 2));
    let line: Vec<f32> = kernel.samples()[grid.linear_index(center)..]
        .iter()
        .step_by(grid.strides()[axis])
        .copied()
        .collect();
    let index = line.iter().position(|&value| value < 0.5 * line[0]).unwrap();
    2.0 * (index as f32 - (0.5 * line[0] - line[index]) / (line[index - 1] - line[index]))
}

#[test]
fn photon_noise_and_correlated_noise_are_not_amplified() {
    let (truth, psf) =
        (map_voxels(&build_phantom(GRID), |_, value| value + 0.05), Psf::Gaussian(vec![4.0]));
    let (blurred, _) = convolve_with_psf(&truth, &psf).unwrap();
    let white = add_gaussian_noise(&map_voxels(&truth, |_, _| 0.0), 1.0, 1).unwrap();
    let (correlated, _) = convolve_with_psf(&white, &Psf::Gaussian(vec![1.9])).unwrap();
    type NoiseScale = fn(f32) -> f32;
    let cases: [(_, _, NoiseScale); 2] =
        [("photon", &white, |value| (0.003 * value).sqrt()), ("correlated", &correlated, |_| 0.05)];
    for (name, noise, compute_scale) in cases {
        let measured = map_voxels(&blurred, |position, value| {
            let value = value.max(0.0);
            (value + compute_scale(value) * noise.samples()[GRID.linear_index(position)]).max(0.0)
        });
        let result = solve_on_cpu(Problem::deblur(&measured, &psf), Network).image;
        let [before, after] =
            [&measured, &result].map(|image| compute_rms_error(image.samples(), truth.samples()));
        assert!(after < 0.75 * before, "{name}: {before} to {after}");
        assert!(result.samples().iter().all(|&value| value >= 0.0));
    }
}

#[test]
fn wrong_sigma_does_not_amplify_noise_and_negative_values_survive() {
    let (truth, psf) =
        (map_voxels(&build_phantom(GRID), |_, value| value - 0.5), Psf::Gaussian(vec![3.0]));
    let measured =
        add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.02, 1).unwrap();
    let solve_with = |sigma, strength| {
        let mut options = ReconstructOptions::default();
        (options.sigma, options.strength) = (sigma, strength);
        Problem::deblur(&measured, &psf).unwrap().solve(&Device::cpu(), &options, |_| ()).unwrap()
    };
    let input_error = compute_rms_error(measured.samples(), truth.samples());
    let error = compute_rms_error(solve_with(Some(0.0), 1.0).image.samples(), truth.samples());
    assert!(error < 0.8 * input_error, "{input_error} to {error}");
    let [weak, strong] =
        [0.2, 5.0].map(|strength| solve_with(None, strength).fit_statistics[0].misfit);
    assert!(strong < weak, "{strong}, {weak}");
}

#[test]
fn beads_are_found_centered_and_averaged() {
    let grid = Grid::volume(90, 70, 25);
    let beads = [
        ([20.3, 21.6, 12.4], 900.0),
        ([61.5, 18.2, 11.1], 500.0),
        ([44.8, 50.5, 13.7], 700.0),
        ([89.0, 60.0, 12.0], 800.0),
    ];
    for bead_count in [1, 4] {
        let field =
            map_voxels(&Image::new(grid, vec![0.0; grid.voxel_count()]).unwrap(), |position, _| {
                let render_bead = |&(center, peak): &([f32; 3], f32)| {
                    let squares = (0..3).map(|axis| {
                        ((position[axis] as f32 - center[axis]) / [2.0, 2.0, 2.5][axis]).powi(2)
                    });
                    peak * (-0.5 * squares.sum::<f32>()).exp()
                };
                100.0 + beads[..bead_count].iter().map(render_bead).sum::<f32>()
            });
        let psf = Psf::Sampled(add_gaussian_noise(&field, 2.0, 1).unwrap().into());
        let truth = build_phantom(VOLUME_GRID);
        let gaussian = Psf::Gaussian([2.0, 2.0, 2.5].map(|sigma| 2.3548 * sigma).into());
        let [actual, expected] =
            [&psf, &gaussian].map(|psf| convolve_with_psf(&truth, psf).unwrap().0);
        let error = compute_rms_error(actual.samples(), expected.samples());
        assert!(error < 0.005, "{bead_count} beads: {error}");
    }
}

#[test]
fn psf_of_objective_has_the_textbook_widths() {
    let objective = Objective {
        numerical_aperture: 0.5,
        wavelength: 500.0,
        immersion_index: 1.33,
        is_confocal: false,
        voxel_size: vec![0.08, 0.08, 0.5],
    };
    let grid = Grid::volume(40, 40, 12);
    let kernel = build_kernel(grid, &Psf::Optical(objective.clone())).unwrap();
    // 0.514 λ / NA, and 0.886 λ / (n - sqrt(n² - NA²)).
    for (axis, expected) in [(0, 0.514 / 0.08), (2, 4.54 / 0.5)] {
        let fwhm = measure_fwhm(&kernel, axis);
        assert!((fwhm / expected - 1.0).abs() < 0.03, "axis {axis}: {fwhm}, expected {expected}");
    }
    let confocal =
        build_kernel(grid, &Psf::Optical(Objective { is_confocal: true, ..objective.clone() }))
            .unwrap();
    assert!((measure_fwhm(&confocal, 2) / measure_fwhm(&kernel, 2) - 0.72).abs() < 0.03);
    let without_size = Psf::Optical(Objective { voxel_size: Vec::new(), ..objective });
    assert_matches!(
        unwrap_reconstruct_error(build_kernel(grid, &without_size)),
        ReconstructError::MissingVoxelSize { axis: 'x' }
    );
}

#[test]
fn psf_may_be_deeper_than_the_stack() {
    let (volume, psf) = (build_phantom(VOLUME_GRID), Psf::Gaussian(vec![3.0, 3.0, 6.0]));
    let (blurred, kernel) = convolve_with_psf(&volume, &psf).unwrap();
    let [truth, stack] = [&volume, &blurred].map(|image| {
        Image::new(Grid::volume(32, 32, 9), image.samples()[8 * 1024..17 * 1024].to_vec()).unwrap()
    });
    let stack = add_gaussian_noise(&stack, 0.005, 1).unwrap();
    assert!(kernel.grid().depth > 2 * stack.grid().depth);
    let result = solve_on_cpu(Problem::deblur(&stack, &Psf::Sampled(kernel.into())), Network).image;
    let [before, after] =
        [&stack, &result].map(|image| compute_rms_error(image.samples(), truth.samples()));
    assert!(after < 0.8 * before, "{before} to {after}");
}

#[test]
fn sensor_defects_are_not_deconvolved() {
    let (truth, psf) =
        (map_voxels(&build_phantom(PLANE_GRID), |_, value| value + 0.2), Psf::Gaussian(vec![3.5]));
    let measured =
        add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.005, 1).unwrap();
    let compute_error = |image: &Image| {
        compute_rms_error(
            solve_on_cpu(Problem::deblur(image, &psf), Network).image.samples(),
            truth.samples(),
        )
    };
    let defective = map_voxels(&measured, |[x, y, _], value| match (x, y) {
        (20 | 21, 60) => 4.0,
        (10, _) | (_, 5..8) => 0.0,
        _ => value,
    });
    let [clean_error, error] = [&measured, &defective].map(compute_error);
    assert!(error < 1.1 * clean_error, "{error}, against {clean_error}");
}

#[test]
fn bright_spots_are_fitted_and_restored_beyond_saturation() {
    let zeros = Image::new(PLANE_GRID, vec![0.0; PLANE_GRID.voxel_count()]).unwrap();
    let random_field = add_gaussian_noise(&zeros, 1.0, 2).unwrap();
    let truth = map_voxels(&random_field, |[x, y, _], value| {
        0.01 + f32::from(value > 2.4 && [x, y].iter().all(|index| (5..70).contains(index)))
    });
    for (fwhm, saturation_level, max_error) in [(1.4, f32::MAX, 0.1), (3.5, 0.06, 0.8)] {
        let psf = Psf::Gaussian(vec![fwhm]);
        let noisy =
            add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.0005, 1).unwrap();
        let measured = map_voxels(&noisy, |_, value| value.min(saturation_level));
        let result = solve_on_cpu(Problem::deblur(&measured, &psf), Network).image;
        let [before, after] =
            [&measured, &result].map(|image| compute_rms_error(image.samples(), truth.samples()));
        assert!(after < max_error * before, "FWHM {fwhm}: {before} to {after}");
    }
}

#[test]
fn noise_of_coarsely_quantized_counts_matches_the_residual() {
    let (truth, psf) =
        (map_voxels(&build_phantom(GRID), |_, value| 1.4 + 4.0 * value), Psf::Gaussian(vec![6.0]));
    let white = add_gaussian_noise(&map_voxels(&truth, |_, _| 0.0), 1.0, 1).unwrap();
    let measured = map_voxels(&convolve_with_psf(&truth, &psf).unwrap().0, |position, value| {
        (value + 0.35 * (value - 1.3).sqrt() * white.samples()[GRID.linear_index(position)]).round()
    });
    let [direct, network] =
        [Direct, Network].map(|method| solve_on_cpu(Problem::deblur(&measured, &psf), method));
    let fit = network.fit_statistics[0];
    assert!(fit.misfit < 1.3 * fit.sigma, "{fit:?}");
    assert!(compute_psnr(&network, &truth) > compute_psnr(&direct, &truth));
}

#[test]
fn total_of_sparse_photon_counts_is_conserved() {
    let zeros = Image::new(PLANE_GRID, vec![0.0; PLANE_GRID.voxel_count()]).unwrap();
    let counts = map_voxels(&add_gaussian_noise(&zeros, 1.0, 1).unwrap(), |[x, y, _], value| {
        // The quantiles of a Poisson distribution with a mean of 0.3.
        let count = [0.646, 1.787, 2.688].iter().filter(|&&quantile| value > quantile).count();
        count as f32 * f32::from((x as f32 - 37.0).hypot(y as f32 - 37.0) < 18.0)
    });
    let result = solve_on_cpu(Problem::deblur(&counts, &Psf::Gaussian(vec![3.5])), Network).image;
    let [expected, actual] = [&counts, &result].map(|image| image.samples().iter().sum::<f32>());
    assert!((actual / expected - 1.0).abs() < 0.05, "{actual}, expected {expected}");
}

#[test]
fn lattice_of_spots_is_not_removed_as_correlated_noise() {
    let truth = map_voxels(&build_phantom(PLANE_GRID), |[x, y, _], _| {
        0.01 + f32::from(x % 9 == 4 && y % 11 == 5)
    });
    let psf = Psf::Gaussian(vec![1.4]);
    let measured =
        add_gaussian_noise(&convolve_with_psf(&truth, &psf).unwrap().0, 0.0005, 1).unwrap();
    let result = solve_on_cpu(Problem::deblur(&measured, &psf), Network).image;
    let [before, after] =
        [&measured, &result].map(|image| compute_rms_error(image.samples(), truth.samples()));
    assert!(after < 0.2 * before, "{before} to {after}");
}
