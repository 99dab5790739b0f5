//! Wrapped phase images, and images that only resemble them.

use std::f32::consts::{PI, TAU};

use pgdl::denoise::Denoised;
use pgdl::phantom::add_gaussian_noise;
use pgdl::{Denoiser, Device, Grid, Image};

const GRIDS: [Grid; 2] = [Grid::plane(128, 96), Grid::volume(40, 32, 24)];

/// Returns a noisy and a clean image, with `compute_value` of each position as the clean value.
fn simulate_images(
    grid: Grid,
    sigma: f64,
    compute_value: impl Fn([usize; 3]) -> f32,
) -> [Image; 2] {
    let clean = Image::new(grid, grid.iter_positions().map(compute_value).collect()).unwrap();
    [add_gaussian_noise(&clean, sigma, 1).unwrap(), clean]
}

/// Applies `convert` to each sample of `image`, and denoises the result.
fn denoise_mapped(image: &Image, convert: impl Fn(f32) -> f32) -> Denoised {
    let image =
        image.with_samples(image.samples().iter().map(|&value| convert(value)).collect()).unwrap();
    Denoiser::new(&Device::cpu(), Default::default()).denoise(&image).unwrap()
}

fn wrap_angle(angle: f32) -> f32 {
    (angle + PI).rem_euclid(TAU) - PI
}

#[test]
fn wrapped_phase_is_denoised_modulo_its_period_in_any_units() {
    for grid in GRIDS {
        // Radians with a slow ramp, and a scanner's integers with many wraps.
        for (slope, scale, offset, quantization_step) in
            [(0.01, 1.0, 0.0, 1e-6), (0.4, 4096.0 / TAU, 2048.0, 1.0)]
        {
            let [noisy, clean] = simulate_images(grid, 0.2, |[x, y, _]| {
                PI + slope * (x as f32 + 0.3 * y as f32 - 25.0)
            });
            let denoised = denoise_mapped(&noisy, |value| {
                ((wrap_angle(value) * scale + offset) / quantization_step).floor()
                    * quantization_step
            });
            assert!(denoised.noise[0].phase.is_some(), "slope {slope} on {grid}");
            let angles = denoised.image.samples().iter().map(|value| (value - offset) / scale);
            assert!(angles.clone().all(|angle| angle.abs() < PI + 0.01));
            let squared_error: f32 =
                angles.zip(clean.samples()).map(|(a, b)| wrap_angle(a - b).powi(2)).sum();
            let error_ratio = (squared_error / grid.voxel_count() as f32).sqrt() / 0.2;
            assert!(error_ratio < 0.3, "error ratio {error_ratio} at slope {slope} on {grid}");
        }
    }
}

#[test]
fn hot_pixels_are_not_classified_as_phase() {
    for grid in GRIDS {
        let [noisy, _] = simulate_images(grid, 0.05, |position| {
            1e3 * f32::from(grid.linear_index(position) % 997 == 500)
        });
        assert_eq!(denoise_mapped(&noisy, |value| value).noise[0].phase, None, "on {grid}");
    }
}

#[test]
fn sharp_edges_and_full_range_noise_are_not_classified_as_phase() {
    for grid in GRIDS {
        for sigma in [0.002, 0.02, 0.1, 3.0] {
            let [noisy, _] =
                simulate_images(grid, sigma, |[x, y, _]| ((x / 10 + y / 10) % 2) as f32);
            let conversions: [fn(f32) -> f32; 3] =
                [|value| value, |value| value.clamp(-0.001, 1.001), |value| (value * 9.0).sin()];
            for (index, convert) in conversions.into_iter().enumerate() {
                let noise = denoise_mapped(&noisy, convert).noise.remove(0);
                assert_eq!(noise.phase, None, "conversion {index} at sigma {sigma} on {grid}");
            }
        }
    }
}

#[test]
fn adjacent_plateaus_at_both_ends_of_the_range_are_not_classified_as_phase() {
    let grid = Grid::volume(48, 48, 48);
    let [noisy, _] = simulate_images(grid, 0.05, |[x, y, _]| match (x, y) {
        (..24, _) => 2.0,
        (_, ..6) => 0.0,
        _ => 0.8,
    });
    assert_eq!(denoise_mapped(&noisy, f32::abs).noise[0].phase, None);
}
