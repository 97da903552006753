//! Azurite's blob service, from npm.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::server::{BUCKET, Recipe, Server, Step, free_ports};

const PACKAGE: &str = "azurite@3.35.0";
const ACCOUNT: &str = "hipfiletest";

/// `hipfile-test-account-key`, in base 64.
const KEY: &str = "aGlwZmlsZS10ZXN0LWFjY291bnQta2V5";

/// A signature by that key, which allows everything on the account's blobs. With it, a client needs to
/// sign nothing.
const SAS: &str = "sv=2019-12-12&ss=b&srt=sco&sp=rwdlac&se=2099-01-01T00%3A00%3A00Z\
                   &sig=Ex9vs6SI%2F3K9QEkwXe8roz5z4a4hZ6L5oBoJ5TQeJ2k%3D";

pub(super) fn install(shell: &Shell) -> Result<PathBuf> {
    let folder = shell.create_dir(format!("target/{PACKAGE}"))?;
    // The list is written last, so an installation that was cut short is made again.
    let list = folder.join("installed.txt");
    if !shell.path_exists(&list) {
        cmd!(shell, "npm install --silent --no-audit --no-fund --ignore-scripts")
            .args(["--prefix".as_ref(), folder.as_os_str(), PACKAGE.as_ref()])
            .run()
            .context("this needs Node.js and npm")?;
        shell.write_file(list, PACKAGE)?;
    }
    Ok(folder.join("node_modules/.bin/azurite-blob"))
}

pub(super) fn start(shell: &Shell) -> Result<Server> {
    let [port] = free_ports()?;
    let mut command = Command::new(install(shell)?);
    command
        .args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string(), "--location", "."])
        .args(["--silent", "--disableTelemetry", "--skipApiVersionCheck"])
        .env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{KEY}"))
        // The program looks for Node.js there.
        .env("PATH", shell.var_os("PATH").unwrap_or_default());
    let container = format!("/{ACCOUNT}/{BUCKET}?restype=container");
    let steps = vec![
        Step::new(port, format!("PUT {container}&{SAS}"), 201),
        // This shows that the server enforces its keys.
        Step::new(port, format!("GET {container}&comp=list"), 403),
    ];
    let variables = vec![
        ("AZURE_STORAGE_ENDPOINT", format!("http://127.0.0.1:{port}/{ACCOUNT}")),
        ("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT.into()),
        ("AZURE_STORAGE_ACCOUNT_KEY", KEY.into()),
        ("HIPFILE_TEST_SAS", SAS.into()),
    ];
    let folder = shell.create_temp_dir()?;
    Server::start(Recipe { command, folder, sockets: Vec::new(), steps, variables })
}
