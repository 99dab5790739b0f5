//! Files that pgdl 0.1.0 wrote in format 1 stay readable, with all their content.
//!
//! Never regenerate `tests/fixtures/format1`: a new format gets a directory of its own. These
//! commands wrote it, on the CPU, and `recipe.toml` is the output of `train --print`:
//!
//! ```sh
//! pgdl train tune2d --print > tune2d.toml
//! pgdl train recipe.toml -o model.safetensors --precision f32
//! pgdl train recipe.toml -o interrupted.safetensors --precision f32  # SIGINT at step 401
//! pgdl simulate --scenario noise --size 24x16 --sigma 0.05 --seed 3  # scene.toml, noisy.npy
//! pgdl denoise noisy.npy -o denoised.npy --model model.safetensors \
//!     --noise white --sigma 0.05 --precision f32                     # also .nii and .tif
//! pgdl train segmenter.toml -o segmenter.safetensors --precision f32
//! pgdl simulate --scenario geometry --size 40x32 --seed 1            # shapes.npy
//! pgdl segment shapes.npy --model segmenter.safetensors -o labels.png
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use crate::common::command::CliWorkingDirectory;
use crate::common::compute_max_abs_error;
use pgdl::io::read;
use pgdl::nn::Network;
use pgdl::phantom::Scene;
use pgdl::train::{InitialWeights, Recipe, Trainer, TrainingInputs};
use pgdl::{Device, Grid, Model, Precision};
use serde_json::{Value, json};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format1").join(name)
}

fn copy_fixtures(names: &[&str]) -> CliWorkingDirectory {
    let directory = CliWorkingDirectory::new();
    for name in names {
        fs::copy(get_fixture_path(name), directory.resolve_path(name)).unwrap();
    }
    directory
}

#[track_caller]
fn assert_samples_match(path: &Path, fixture_name: &str) {
    let (actual, expected) = (read(path).unwrap(), read(get_fixture_path(fixture_name)).unwrap());
    assert_eq!(actual.grid(), expected.grid());
    let difference = compute_max_abs_error(actual.samples(), expected.samples());
    assert!(difference < 1e-4, "{fixture_name}: the maximum absolute difference is {difference}");
}

/// Asserts that every value in `expected` is in `actual`, whose tables may have additional keys.
fn assert_contains(actual: &Value, expected: &Value, key_path: &str) {
    match expected {
        Value::Object(table) => {
            for (key, value) in table {
                assert_contains(&actual[key], value, &format!("{key_path}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{key_path}");
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual[index], item, &format!("{key_path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{key_path}"),
    }
}

fn assert_toml_contains_fixture(text: &str, fixture_name: &str) {
    let expected = fs::read_to_string(get_fixture_path(fixture_name)).unwrap();
    let [actual, expected] = [text, &expected].map(|text| toml::from_str(text).unwrap());
    assert_contains(&actual, &expected, fixture_name);
}

#[test]
fn model_reproduces_stored_output() {
    let model = Model::load(get_fixture_path("model.safetensors")).unwrap();
    assert_eq!(*model.network(), Network::EncoderDecoder { dimensions: 2, width: 2 });
    assert_toml_contains_fixture(model.recipe().unwrap(), "recipe.toml");

    let directory = copy_fixtures(&["model.safetensors", "noisy.npy"]);
    directory.run_json_command(
        "denoise noisy.npy -o output.npy --model model.safetensors \
         --noise white --sigma 0.05 --precision f32",
    );
    assert_samples_match(&directory.resolve_path("output.npy"), "denoised.npy");
}

#[test]
fn segmenter_without_flows_reproduces_stored_labels_and_can_be_fine_tuned() {
    let directory = copy_fixtures(&["segmenter.safetensors", "shapes.npy"]);
    directory.run_json_command(
        "segment shapes.npy --model segmenter.safetensors -o output.png --device reference",
    );
    assert_samples_match(&directory.resolve_path("output.png"), "labels.png");

    let recipe = Recipe::load(get_fixture_path("segmenter.toml")).unwrap();
    let initial_model = Model::load(get_fixture_path("segmenter.safetensors")).ok();
    let inputs = TrainingInputs { dataset: None, initial_model };
    let trainer = Trainer::with_inputs(&Device::cpu(), recipe, inputs, Precision::F32).unwrap();
    // An untrained network's loss is 1.04.
    assert!(trainer.progress().best.unwrap().loss < 0.25, "{:?}", trainer.progress());
}

#[test]
fn checkpoint_resumes_to_expected_final_loss() {
    let path = get_fixture_path("interrupted.safetensors.checkpoint");
    let mut trainer =
        Trainer::from_checkpoint(&Device::cpu(), &path, None, None, Precision::F32).unwrap();
    assert_eq!(*trainer.recipe(), Recipe::load(get_fixture_path("recipe.toml")).unwrap());
    let progress = trainer.progress();
    assert_eq!((progress.step, progress.best.unwrap().step), (401, 400));

    while !trainer.is_finished() {
        trainer.step().unwrap();
    }
    assert_eq!(trainer.progress().step, 600);
    // The uninterrupted run ended at 0.07080; the checkpoint's best loss is 0.07139.
    let loss = trainer.progress().best.unwrap().loss;
    assert!((loss - 0.07080).abs() < 1e-4, "the validation loss is {loss}");
}

#[test]
fn recipes_load_with_stored_values() {
    let recipe = Recipe::load(get_fixture_path("recipe.toml")).unwrap();
    assert_eq!((recipe.seed, recipe.data.size, recipe.data.batch), (7, Grid::plane(16, 16), 4));
    assert_eq!((recipe.optimiser.steps, recipe.optimiser.learning_rate), (600, 0.003));
    assert_toml_contains_fixture(&recipe.to_toml(), "recipe.toml");

    let recipe = Recipe::load(get_fixture_path("tune2d.toml")).unwrap();
    assert_eq!((recipe.start, recipe.data.scenario), (Some(InitialWeights::General), None));
    assert_toml_contains_fixture(&recipe.to_toml(), "tune2d.toml");
}

#[test]
fn scene_loads_with_stored_values_and_renders_stored_image() {
    let scene = Scene::load(get_fixture_path("scene.toml")).unwrap();
    assert_eq!(scene.layers.iter().map(|layer| layer.label).collect::<Vec<_>>(), [0, 1, 2, 3]);
    assert_toml_contains_fixture(&scene.to_toml(), "scene.toml");

    let directory = copy_fixtures(&["scene.toml"]);
    directory.run_json_command(
        "simulate --scene scene.toml --size 24x16 --sigma 0.05 --seed 3 -o output",
    );
    assert_samples_match(&directory.resolve_path("output/noisy.npy"), "noisy.npy");
}

#[test]
fn history_is_read_from_each_image_format() {
    let expected = json!([
        { "pgdl": "0.1.0", "command": "simulate", "sigma": 0.05, "seed": 3 },
        {
            "pgdl": "0.1.0",
            "command": "denoise",
            "model": "weights 3114ff85",
            "noise": "white",
            "sigma": 0.05,
            "precision": "f32",
            "input": "bfb1e0f0",
        },
    ]);
    for name in ["denoised.nii", "denoised.npy", "denoised.tif"] {
        let image = read(get_fixture_path(name)).unwrap();
        assert_contains(&json!(image.header().history()), &expected, name);
    }
}
