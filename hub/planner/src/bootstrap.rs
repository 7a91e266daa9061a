//! Starting etcd once and only once. Talos would start it on every node that is asked, so all of the care is here.

use postern_model::{BootstrapChoice, Formation, NodeId};

use crate::step::{Action, Step};
use crate::world::{Node, World};

/// The next step, or else what the hub waits for. Neither, once the cluster has formed.
pub fn plan(world: &World) -> Option<Result<Step, String>> {
    if world.progress.formation.is_done() {
        return None;
    }
    if let Some(node) = world
        .etcd_candidates()
        .find(|node| has_data(node) == Some(true))
    {
        return Some(Ok(node.step(Action::NoteFormed)));
    }
    // Only what cannot be undone counts: a revoked or stopped machine still has its disk.
    let is_gone = |id: &NodeId| {
        world
            .nodes
            .iter()
            .all(|node| node.record.id != *id || world.is_terminated(node))
    };
    Some(match &world.progress.formation {
        Formation::Chosen(choice) if is_gone(&choice.node_id) => {
            check_others(world, choice).and_then(|()| choose(world))
        }
        Formation::Chosen(choice) => ask(world, choice),
        _ => choose(world),
    })
}

fn choose(world: &World) -> Result<Step, String> {
    let is_fit =
        |node: &&Node| has_data(node) == Some(false) && node.given_up().is_none() && node.stays();
    let chosen = world
        .control_planes()
        .find(is_fit)
        .ok_or("no control plane is ready to be bootstrapped")?;
    Ok(chosen.step(Action::Choose))
}

fn ask(world: &World, choice: &BootstrapChoice) -> Result<Step, String> {
    let node = world
        .nodes
        .iter()
        .find(|node| node.record.id == choice.node_id)
        .ok_or("the chosen node is forgotten")?;
    let name = &node.record.name;
    let seen = node.seen.as_ref().map_err(|why| {
        format!("{name} is chosen to start etcd, but {why}; if it is gone for good, `postern nodes forget {name}`")
    })?;
    // Until the node has etcd's data, its agreement lives only in its memory.
    if has_data(node).is_none() || choice.agreed_in.as_ref() == Some(&seen.boot_id) {
        return Err(format!("etcd is starting on {name}"));
    }
    check_others(world, choice)?;
    Ok(node.step(Action::Bootstrap {
        boot_id: seen.boot_id.clone(),
        is_first: !choice.was_asked,
    }))
}

/// An earlier call may have started a cluster that lives on in a node that joined it, while the hub was not looking.
fn check_others(world: &World, choice: &BootstrapChoice) -> Result<(), String> {
    let mut others = world
        .etcd_candidates()
        .filter(|node| choice.was_asked && node.record.id != choice.node_id);
    match others
        .find(|node| has_data(node).is_none() && !world.is_terminated(node))
        .map(|node| &node.record.name)
    {
        Some(name) => Err(format!(
            "{name} may have joined an etcd that was started, and cannot be asked; \
             if it is gone for good, `postern nodes forget {name}`"
        )),
        None => Ok(()),
    }
}

fn has_data(node: &Node) -> Option<bool> {
    node.seen.as_ref().ok()?.has_etcd_data
}
