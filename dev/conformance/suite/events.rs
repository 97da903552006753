//! Events, within a process and between two.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use hipfile::{Error, Event, EventFlags, EventHandle};

use crate::support::*;

fn shareable() -> EventFlags {
    EventFlags::INTERPROCESS | EventFlags::DISABLE_TIMING
}

pub fn flags_are_validated(fx: &Fixture) -> Outcome {
    let (device, system) = (EventFlags::RELEASE_TO_DEVICE, EventFlags::RELEASE_TO_SYSTEM);
    for flags in
        [EventFlags::BLOCKING_SYNC, EventFlags::DISABLE_TIMING | device, system, shareable()]
    {
        let event = fx.gpu.event_with(flags)?;
        event.record(&fx.stream)?;
        event.synchronize()?;
        assert!(event.query()?);
    }
    assert_invalid!(fx.gpu.event_with(device | system), "exclude each other");
    assert_invalid!(fx.gpu.event_with(EventFlags::INTERPROCESS), "DISABLE_TIMING");
    assert_invalid!(fx.gpu.event()?.export(), "INTERPROCESS");
    Ok(())
}

pub fn an_event_never_recorded_is_complete(fx: &Fixture) -> Outcome {
    let exported = fx.gpu.event_with(shareable())?;
    for event in [&fx.gpu.event()?, &exported, &fx.gpu.open_event(exported.export()?)?] {
        assert!(event.query()?);
        event.synchronize()?;
        fx.stream.wait_event(event)?;
    }
    Ok(fx.stream.synchronize()?)
}

pub fn an_event_follows_its_latest_record(fx: &Fixture) -> Outcome {
    fx.needs_separate_queues()?;
    let (event, waiter, idle) = (fx.gpu.event()?, fx.gpu.stream()?, fx.gpu.stream()?);
    let gate = Gate::hold(&fx.stream)?;
    event.record(&fx.stream)?;
    waiter.wait_event(&event)?;
    assert!(!event.query()?);
    event.record(&idle)?;
    event.synchronize()?;
    assert!(!waiter.is_idle()?, "it still waits for the earlier record");
    gate.open()?;
    Ok(waiter.synchronize()?)
}

pub fn elapsed_time_and_each_of_its_errors(fx: &Fixture) -> Outcome {
    let (start, end, untimed) =
        (fx.gpu.event()?, fx.gpu.event()?, fx.gpu.event_with(EventFlags::DISABLE_TIMING)?);
    let elsewhere = fx.other_device(|_| {})?.event()?;
    [&start, &untimed].into_iter().try_for_each(|event| event.record(&fx.stream))?;
    start.synchronize()?;
    assert_fails!(end.elapsed_since(&start), Error::NoTiming(_), "never been recorded");
    assert_fails!(untimed.elapsed_since(&start), Error::NoTiming(_), "timing turned off");
    assert_fails!(elsewhere.elapsed_since(&start), Error::DeviceMismatch(_));

    let gate = Gate::hold(&fx.stream)?;
    end.record(&fx.stream)?;
    assert_fails!(end.elapsed_since(&start), Error::NotReady);
    std::thread::sleep(Duration::from_millis(20));
    gate.open()?;
    end.synchronize()?;
    assert!(end.elapsed_since(&start)? >= Duration::from_millis(19));
    assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
    Ok(())
}

/// Exports an event. Then, at each line of input, it records it behind a gate or opens that gate.
fn export(fx: &Fixture) -> Outcome {
    let (event, mut gate) = (fx.gpu.event_with(shareable())?, None);
    std::io::stdout().write_all(&event.export()?.to_bytes())?;
    println!();
    for _ in std::io::stdin().lines() {
        match gate.take() {
            Some(gate) => Gate::open(gate)?,
            None => {
                gate = Some(Gate::hold(&fx.stream)?);
                event.record(&fx.stream)?;
            }
        }
        println!();
    }
    Ok(())
}

struct Exporter(Child, BufReader<ChildStdout>);

impl Exporter {
    fn start(fx: &Fixture) -> Result<(Self, Event)> {
        let mut child =
            fx.child("exporter")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut output, mut handle) = (BufReader::new(child.stdout.take().unwrap()), [0; 64]);
        output.read_exact(&mut handle)?;
        output.skip_until(b'\n')?;
        Ok((Self(child, output), fx.gpu.open_event(EventHandle::from_bytes(handle))?))
    }

    fn step(&mut self) -> Outcome {
        writeln!(self.0.stdin.as_ref().unwrap())?;
        ensure!(self.1.skip_until(b'\n')? == 1, "the exporter has failed");
        Ok(())
    }
}

pub fn an_importer_sees_later_records(fx: &Fixture) -> Outcome {
    if role().is_some() {
        return export(fx);
    }
    let (mut exporter, event) = Exporter::start(fx)?;
    assert_invalid!(event.record(&fx.stream), "exported it");
    for _ in 0..3 {
        exporter.step()?;
        assert!(!event.query()?);
        std::thread::scope(|scope| {
            // Where waits are callbacks, this blocks instead.
            let waiter =
                scope.spawn(|| fx.stream.wait_event(&event).and_then(|()| fx.stream.synchronize()));
            std::thread::sleep(Duration::from_millis(20));
            assert!(!waiter.is_finished());
            exporter.step()?;
            event.synchronize()?;
            anyhow::Ok(waiter.join().unwrap()?)
        })?;
    }
    assert!(exporter.0.wait()?.success());
    assert!(event.query()?, "its last record was reached before it left");
    Ok(())
}

pub fn an_importer_outlives_an_exporter_that_is_killed(fx: &Fixture) -> Outcome {
    if role().is_some() {
        return export(fx);
    }
    let ((mut exporter, event), (file, _), buffer) =
        (Exporter::start(fx)?, fx.file_with(&[])?, fx.buffer(100)?);
    exporter.step()?;
    let waits_on_stream = !fx.target.config.force_callbacks && !double::plays("no-wait-value");
    let write = waits_on_stream
        .then(|| {
            fx.stream.wait_event(&event).and_then(|()| file.write_at_async(&buffer, 0, &fx.stream))
        })
        .transpose()?;
    exporter.0.kill()?;
    assert_fails!(event.synchronize(), Error::ExporterGone);
    assert_fails!(event.query(), Error::ExporterGone);
    if let Some(write) = write {
        assert_fails!(write.wait(), Error::Poisoned(_), "exported the event is gone");
        assert_fails!(fx.stream.synchronize(), Error::ExporterGone);
    }
    assert_fails!(fx.stream.wait_event(&event), Error::ExporterGone);
    exporter.0.wait()?;
    assert_eq!(Way::Ordered.write(fx, &file, &buffer, 0)?, 100);
    Ok(())
}

pub fn a_stale_or_foreign_handle_is_an_error(fx: &Fixture) -> Outcome {
    let stale = fx.gpu.event_with(shareable())?.export()?;
    let _with_its_descriptor_number = fx.gpu.event_with(shareable())?;
    assert_fails!(fx.gpu.open_event(stale), Error::ExporterGone);
    assert_invalid!(fx.gpu.open_event(EventHandle::from_bytes([7; 64])), "handle");
    Ok(())
}
