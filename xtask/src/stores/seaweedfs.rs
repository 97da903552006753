//! seaweedfs, from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use xshell::Shell;

use super::server::{
    ACCESS_KEY, BUCKET, Recipe, SECRET_KEY, Server, Step, free_ports, s3_variables,
};
use crate::tools;

const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];

pub(super) fn install(shell: &Shell) -> Result<PathBuf> {
    Ok(tools::conda(shell, "seaweedfs", &["seaweedfs=4.18"])?.join("bin/weed"))
}

pub(super) fn start(shell: &Shell) -> Result<Server> {
    let folder = shell.create_temp_dir()?;
    let identities = json!({ "identities": [{
        "name": "tests",
        "credentials": [{ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY }],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }] });
    shell.write_file(folder.path().join("identities.json"), identities.to_string())?;

    let mut command = Command::new(install(shell)?);
    command
        .args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"])
        .args(["-master.telemetry=false", "-master.peers=none"])
        // Each bucket takes seven volumes at once. They grow only as they are filled.
        .args(["-master.volumeSizeLimitMB=1024", "-volume.max=256", "-volume.minFreeSpace=0"])
        .args(["-filer", "-filer.localSocket=filer.sock"])
        .args(["-s3", "-s3.config=identities.json", "-s3.localSocket=s3.sock"])
        .args(["-s3.port.iceberg=0", "-s3.iam=false"]);
    let ports = free_ports::<8>()?;
    let mut sockets = Vec::new();
    for (name, [http, grpc]) in SERVICES.iter().zip(ports.as_chunks().0) {
        command.args([format!("-{name}.port={http}"), format!("-{name}.port.grpc={grpc}")]);
        // The server has no flag to move these.
        sockets.push(format!("/tmp/seaweedfs-{name}-grpc-{grpc}.sock"));
    }

    let [master, _, _, _, filer, _, s3, _] = ports;
    let steps = vec![
        Step::new(filer, format!("POST /buckets/{BUCKET}/"), 201),
        // This makes the first volume, once the volume server has joined the master.
        Step::new(master, format!("GET /dir/assign?collection={BUCKET}"), 200),
        // A new master that has a volume waits some 15 s for more servers to join. Uploads stall or
        // fail meanwhile, so one is made here, outside the bucket.
        Step { body: "x", ..Step::new(filer, "PUT /first-upload".into(), 201) },
        // This shows that the server enforces its keys.
        Step::new(s3, format!("GET /{BUCKET}"), 403),
    ];
    let variables = s3_variables(s3, "us-east-1");
    Server::start(Recipe { command, folder, sockets, steps, variables })
}
