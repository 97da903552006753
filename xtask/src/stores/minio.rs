//! MinIO, from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use super::server::{
    ACCESS_KEY, BUCKET, Recipe, SECRET_KEY, Server, Step, free_ports, s3_variables,
};
use crate::tools;

/// It is not the one that clients assume.
const REGION: &str = "eu-west-3";

pub(super) fn install(shell: &Shell) -> Result<PathBuf> {
    Ok(tools::conda(shell, "minio", &["minio-server=2025.01.20.14.49.07"])?.join("bin/minio"))
}

pub(super) fn start(shell: &Shell) -> Result<Server> {
    let folder = shell.create_temp_dir()?;
    shell.create_dir(folder.path().join("data").join(BUCKET))?;
    let [port] = free_ports()?;
    let mut command = Command::new(install(shell)?);
    command
        .args(["server", "--address", &format!("127.0.0.1:{port}"), "data"])
        .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
        .envs([("MINIO_SITE_REGION", REGION), ("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
    let steps = vec![
        Step::new(port, "GET /minio/health/cluster".into(), 200),
        // This shows that the server enforces its keys.
        Step::new(port, format!("GET /{BUCKET}"), 403),
    ];
    let variables = s3_variables(port, REGION);
    Server::start(Recipe { command, folder, sockets: Vec::new(), steps, variables })
}
