//! One record under gets and conditional puts, as a model for the linearizability checker.

use porcupine_rs::Model;

/// A version and a value.
pub type Held = Option<(u64, Vec<u8>)>;

#[derive(Clone, Debug)]
pub enum Call {
    Get(Held),
    Put { expected: Option<u64>, value: Vec<u8>, stored: Option<u64> },
}

#[derive(Clone, Debug)]
pub struct Register;

impl Model for Register {
    type State = Held;
    type Op = Call;
    type Metadata = ();

    fn init() -> Held {
        None
    }

    fn step(held: &Held, call: &Call) -> (bool, Held) {
        let version = held.as_ref().map(|(version, _)| *version);
        match call {
            Call::Get(found) => (found == held, held.clone()),
            Call::Put { expected, stored: None, .. } => (*expected != version, held.clone()),
            Call::Put { expected, value, stored: Some(new) } => {
                (*expected == version && Some(*new) > version, Some((*new, value.clone())))
            }
        }
    }
}
