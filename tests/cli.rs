//! End-to-end tests of the subcommands of the `pgdl` binary.

use std::fs;

use pgdl::io::{Output, Overwrite};
use serde_json::Value;

use crate::common::command::CliWorkingDirectory;

const TINY_RECIPE: &str = r#"format = 1
network = { kind = "encoder-decoder", dimensions = 2, width = 4 }
data = { scenario = "noise", size = "16x16", batch = 4, sigma = [0.05, 0.05] }
optimiser = { steps = 2000, learning_rate = 3e-3 }
validation = { every = 20, batches = 1, patience = 100 }
"#;

#[test]
fn demo_improves_psnr_and_writes_preview() {
    let directory = CliWorkingDirectory::new();
    let scores = directory.run_json_command("demo");
    assert!(
        scores["denoised"]["psnr"].as_f64().unwrap()
            > scores["noisy"]["psnr"].as_f64().unwrap() + 12.0
    );
    assert!(directory.read_file("pgdl-demo/demo.png").starts_with(b"\x89PNG"));
    directory.assert_command_fails("demo", 1, &["--force"]);
}

#[test]
fn simulated_phantom_is_denoised_and_reproducible_from_scene_file() {
    let directory = CliWorkingDirectory::with_phantom();
    let summary = directory.run_json_command("denoise sim/noisy.npy -o out.nii.gz");
    assert!((summary["sigma"][0].as_f64().unwrap() - 0.05).abs() < 0.005);
    assert!(
        directory.run_json_command("metrics sim/clean.npy out.nii.gz --range 1")["psnr"]
            .as_f64()
            .unwrap()
            > 36.0
    );
    directory.run_json_command("simulate --scene sim/scene.toml --size 96x64 -o rerun");
    assert_eq!(directory.read_file("rerun/noisy.npy"), directory.read_file("sim/noisy.npy"));
}

#[test]
fn simulate_writes_missing_mask_and_activation_table() {
    let directory = CliWorkingDirectory::new();
    let summary = directory.run_json_command(
        "simulate --scenario brain --size 24x24x24 --missing-slices 0.25 --rician -o sim",
    );
    let table = String::from_utf8(directory.read_file("sim/activations.tsv")).unwrap();
    assert_eq!(table.lines().count(), 1 + summary["activations"].as_array().unwrap().len());
    let [noisy, missing] = ["noisy", "missing"]
        .map(|name| pgdl::io::read(directory.resolve_path(&format!("sim/{name}.nii.gz"))).unwrap());
    assert_eq!(missing.samples().iter().sum::<f32>(), 6.0 * 24.0 * 24.0);
    assert!(
        noisy
            .samples()
            .iter()
            .zip(missing.samples())
            .all(|(value, &mask_value)| (*value >= 0.0) == (mask_value == 0.0))
    );
    directory.assert_command_fails("simulate --bias 3 -o other", 1, &["bias", "between 0 and 1"]);
}

#[test]
fn reproduce_meets_targets_and_writes_self_contained_report() {
    let directory = CliWorkingDirectory::new();
    let results = directory.run_json_command("reproduce --scenes 8 -o out");
    assert_eq!(
        results,
        serde_json::from_slice::<Value>(&directory.read_file("out/results.json")).unwrap()
    );
    let rows = results["scenarios"].as_array().unwrap();
    assert!(rows.len() == 6 && rows.iter().all(|row| row["reaches_target"] == true), "{rows:?}");
    let claim = &results["claims"][4];
    assert!(
        claim["claim"].as_str().unwrap().contains("located") && claim["holds"] == true,
        "{claim}"
    );
    let results =
        directory.run_json_command("reproduce --scenes 1 --ablation --steps 1 -o out --force");
    for comparison in results["ablation"]["comparisons"].as_array().unwrap() {
        let count_trials = |arm: &str| comparison[arm]["tuning"].as_array().unwrap().len();
        assert_eq!(count_trials("with"), count_trials("without"));
        assert_eq!(comparison["without"]["chosen"]["weight"], 0.0);
    }
    let html = String::from_utf8(directory.read_file("out/report.html")).unwrap();
    assert_eq!(html.matches("<figure").count(), 8);
    assert_eq!(html.matches("src=").count(), html.matches("src=\"data:image/").count());
    assert!(!html.contains("href=") && !html.contains("<script") && html.contains("RMSE without"));
    directory.assert_command_fails("reproduce -o out", 1, &["--force"]);
}

#[test]
fn train_fits_valid_dataset_and_rejects_invalid_datasets() {
    let directory = CliWorkingDirectory::with_phantom();
    fs::write(
        directory.resolve_path("tiny.toml"),
        TINY_RECIPE.replace("2000", "400").replace("width = 4", "width = 8"),
    )
    .unwrap();
    let copy_file = |source: &str, destination: &str| {
        fs::create_dir_all(directory.resolve_path(destination).parent().unwrap()).unwrap();
        fs::copy(directory.resolve_path(source), directory.resolve_path(destination)).unwrap();
    };
    let arguments = "train tiny.toml --data patients -o trained.safetensors --force";
    copy_file("sim/scene.toml", "patients/notes.txt");
    directory.assert_command_fails(arguments, 1, &["patients", "`noisy`"]);
    copy_file("sim/noisy.npy", "patients/Noisy/a.npy");
    directory.assert_command_fails(arguments, 1, &["no clean images"]);
    copy_file("sim/clean.npy", "patients/clean/A.NPY");
    copy_file("sim/scene.toml", "patients/clean/._a.npy");
    assert!(directory.run_json_command(arguments)["best"]["gain_db"].as_f64().unwrap() > 3.0);
    assert!(
        !String::from_utf8_lossy(&directory.read_file("trained.safetensors")).contains("patients")
    );
    directory.run_json_command("denoise sim/noisy.npy -o out.npy --model trained.safetensors");
    assert!(
        directory.run_json_command("metrics sim/clean.npy out.npy --range 1")["psnr"]
            .as_f64()
            .unwrap()
            > 29.0
    );

    directory.run_json_command(
        "train --start trained.safetensors --data patients tiny.toml -o tuned.safetensors",
    );

    copy_file("sim/noisy.npy", "patients/Noisy/b.npy");
    directory.assert_command_fails(arguments, 1, &["b.npy", "same name in `clean`"]);
    directory.run_json_command("simulate --size 12x12 -o small");
    copy_file("small/clean.npy", "patients/clean/b.npy");
    directory.assert_command_fails(arguments, 1, &["b.npy", "differ in shape"]);
    copy_file("small/noisy.npy", "patients/Noisy/b.npy");
    directory.assert_command_fails(arguments, 1, &["b.npy", "too small"]);
}

#[test]
fn denoise_adapts_model_and_writes_extra_outputs() {
    let directory = CliWorkingDirectory::new();
    directory.run_json_command("simulate --scenario waves --size 160x160 --sigma 0.2 -o sim");
    let compute_psnr = |name: &str| {
        directory.run_json_command(&format!("metrics sim/clean.npy {name}"))["psnr"]
            .as_f64()
            .unwrap()
    };
    directory.run_json_command("denoise sim/noisy.npy -o baseline.npy");
    let extra_output_flags =
        "--report b.html --uncertainty u.nii --residual r.npy --save-model m.safetensors";
    let summary = directory.run_json_command(&format!(
        "denoise sim/noisy.npy -o adapted.npy --adapt --steps 30 {extra_output_flags}"
    ));
    assert!(
        summary["adapted_steps"].as_u64() > Some(0)
            && compute_psnr("adapted.npy") > compute_psnr("baseline.npy") + 0.1
    );
    assert!(summary["noise"][0]["kind"] == "gaussian" && summary["report"]["audit"].is_object());
    assert!(!String::from_utf8(directory.read_file("b.html")).unwrap().contains("noisy.npy"));
    assert!(directory.resolve_path("u.nii").exists() && directory.resolve_path("r.npy").exists());
    directory.run_json_command("denoise sim/noisy.npy -o reloaded.npy --model m.safetensors");
    let read_samples = |name| pgdl::io::read(directory.resolve_path(name)).unwrap().into_samples();
    assert!(read_samples("reloaded.npy") == read_samples("adapted.npy"));

    directory.run_json_command("simulate --size 40x40 -o small");
    assert_eq!(
        directory.run_json_command("denoise small/noisy.npy -o small.npy --adapt")["adapted_steps"],
        0
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o x.npy --residual ./x.npy",
        1,
        &["two outputs"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o x.hdr --residual x.img",
        1,
        &["two outputs"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o x.npy --residual sim/noisy.npy --force",
        1,
        &["the input"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o x.npy --uncertainty u.png",
        1,
        &["u.png", "integers"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy sim/clean.npy -o out/ --report x.html",
        1,
        &["one input"],
    );
    assert!(!directory.resolve_path("x.npy").exists());
}

#[test]
fn invalid_input_errors_state_cause() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.run_json_command("simulate --size 20x20 -o small");
    fs::write(directory.resolve_path("typo.toml"), TINY_RECIPE.replace("batch =", "bacth ="))
        .unwrap();
    fs::write(directory.resolve_path("indivisible.toml"), TINY_RECIPE.replace("16x16", "16x18"))
        .unwrap();
    fs::write(
        directory.resolve_path("huge.toml"),
        TINY_RECIPE.replace("16x16", "60000x60000").replace("batch = 4", "batch = 4096"),
    )
    .unwrap();
    fs::write(directory.resolve_path("divergent.toml"), TINY_RECIPE.replace("3e-3", "100"))
        .unwrap();
    directory.assert_command_fails(
        "metrics sim/clean.npy small/clean.npy",
        1,
        &["small/clean.npy", "shape"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o out.npy --model sim/clean.npy",
        1,
        &["clean.npy", "safetensors"],
    );
    directory.assert_command_fails("denoise sim/noisy.npy -o out.jpg", 1, &["out.jpg", ".npy"]);
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o out.npy --memory 1",
        1,
        &["memory", "--memory"],
    );
    directory.assert_command_fails(
        "denoise sim/noisy.npy -o out.npy --device nonexistent",
        1,
        &["cpu"],
    );
    directory.assert_command_fails("denoise sim/noisy.npy -o out.npy --sigma -1", 2, &["--sigma"]);
    directory.assert_command_fails("simulate --size 0x4 -o none", 2, &["128x128"]);
    directory.assert_command_fails(
        "train typo.toml -o m.safetensors",
        1,
        &["typo.toml", "line 3", "bacth"],
    );
    directory.assert_command_fails(
        "train indivisible.toml -o m.safetensors",
        1,
        &["indivisible.toml", "line 3", "multiple of 4"],
    );
    directory.assert_command_fails("train huge.toml -o m.safetensors", 1, &["not enough memory"]);
    directory.assert_command_fails("train nonexistent -o m.safetensors", 1, &["quick2d"]);
    directory.assert_command_fails("train -o m.safetensors --resume", 1, &["no checkpoint"]);
    directory.assert_command_fails(
        "train divergent.toml -o m.safetensors",
        1,
        &["diverged", "learning_rate"],
    );
    assert!(
        !directory.resolve_path("out.npy").exists()
            && !directory.resolve_path("m.safetensors").exists()
    );
}

#[test]
fn library_errors_end_with_flag_hint() {
    let directory = CliWorkingDirectory::with_phantom();
    directory.run_json_command("simulate --size 20x20 -o small");
    let image = pgdl::io::read(directory.resolve_path("small/clean.npy")).unwrap();
    let zeros = image.with_samples(vec![0.0; 20 * 20]).unwrap();
    let output = Output::new(directory.resolve_path("zeros.npy"), Overwrite::Refuse).unwrap();
    pgdl::io::write(&zeros, output).unwrap();
    for (arguments, expected_ending) in [
        ("convert sim/noisy.npy -o sim/clean.npy", "already exists; add --force to replace it\n"),
        ("info sim/noisy.npy --axes ZYX", "; correct --axes\n"),
        ("convert sim/noisy.npy -o out.nii --dtype int16", "; the flag is --dtype\n"),
        ("metrics zeros.npy small/clean.npy", "; add --range\n"),
        ("train -o model.safetensors --resume", "; remove --resume\n"),
    ] {
        directory.assert_command_fails(arguments, 1, &["error: ", expected_ending]);
    }
}

#[cfg(unix)]
#[test]
fn training_resumed_after_sigint_matches_uninterrupted_run() {
    use std::io::{BufRead, BufReader};

    let directory = CliWorkingDirectory::with_phantom();
    fs::write(directory.resolve_path("tiny.toml"), TINY_RECIPE).unwrap();
    directory.run_json_command("train tiny.toml -o uninterrupted.safetensors");

    let mut command = directory.build_command("train tiny.toml -o resumed.safetensors");
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().starts_with("training on"));
    std::process::Command::new("sh")
        .args(["-c", &format!("kill -INT {}", child.id())])
        .status()
        .unwrap();
    assert!(lines.last().unwrap().contains("--resume"));
    assert_eq!(child.wait().unwrap().code(), Some(1));

    directory.assert_command_fails("train tiny.toml -o resumed.safetensors", 1, &["--resume"]);
    directory.run_json_command("train -o resumed.safetensors --resume");
    assert_eq!(
        directory.read_file("resumed.safetensors"),
        directory.read_file("uninterrupted.safetensors")
    );
    assert!(!directory.resolve_path("resumed.safetensors.checkpoint").exists());
    directory.run_json_command("denoise sim/noisy.npy -o out.npy --model resumed.safetensors");
    assert!(
        directory.run_json_command("metrics sim/clean.npy out.npy --range 1")["psnr"]
            .as_f64()
            .unwrap()
            > 28.0
    );
}

#[test]
fn devices_and_bench_print_json() {
    let directory = CliWorkingDirectory::new();
    assert!(directory.run_json_command("devices")["cpu"].as_str().unwrap().starts_with("CPU"));
    let result = directory.run_json_command(
        "bench --workload train3d --size 8x8x8 --precision f32 --seconds 0 --profile",
    );
    assert_eq!(
        (result["workload"].as_str(), result["precision"].as_str()),
        (Some("train3d"), Some("f32"))
    );
    assert!(result["median_ms"].is_f64() && result["kernels"].as_array().unwrap().len() > 23);
}

#[test]
fn export_writes_built_in_models_and_never_overwrites_input() {
    let directory = CliWorkingDirectory::new();
    assert_eq!(
        directory.run_json_command("export paper -o paper.safetensors")["network"]["dimensions"],
        2
    );
    assert_eq!(
        pgdl::Model::load(directory.resolve_path("paper.safetensors")).unwrap(),
        *pgdl::Model::paper(2)
    );
    directory.run_json_command("export paper.safetensors -o a.ONNX");
    directory.run_json_command("export paper2d -o b.onnx");
    assert_eq!(directory.read_file("a.ONNX"), directory.read_file("b.onnx"));
    directory.assert_command_fails(
        "export paper.safetensors -o paper.safetensors --force",
        1,
        &["paper.safetensors"],
    );
    directory.assert_command_fails("export paper4d -o c.onnx", 1, &["general3d"]);
    directory.assert_command_fails("export paper3d -o c.pt", 1, &[".onnx"]);
}
