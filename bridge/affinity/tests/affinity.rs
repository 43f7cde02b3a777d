#![cfg(test)]

use inferry_affinity::{Offer, PrefixHasher, PrefixHashes, Seen, choose};

fn prefix(bytes: &[u8], piece: usize, key: Option<&str>) -> PrefixHashes {
    let mut hasher = PrefixHasher::default();
    bytes.chunks(piece).for_each(|piece| hasher.write(piece));
    hasher.finish(key)
}

#[test]
fn a_match_is_known_to_a_sixteenth_however_the_bytes_were_cut() {
    let prompt = Vec::from_iter((0..300_000_u32).map(|at| (at % 251) as u8));
    let mut seen = Seen::default();
    seen.add(&prefix(&prompt, 1000, None));
    for shared in [0, 63, 64, 1000, 5000, 77_777, 300_000] {
        let other = prefix(&[&prompt[..shared], &[255; 9000]].concat(), 7, None);
        let worth = seen.offer(&other, 0).worth;
        assert!(worth <= shared && shared - worth < 64.max(shared / 16), "{worth} of {shared}");
        assert!(other.marks.len() < 160);
    }
}

#[test]
fn a_known_key_outweighs_a_whole_match() {
    let (mut with_prompt, mut with_key) = (Seen::default(), Seen::default());
    with_prompt.add(&prefix(&[1; 99_999], 512, None));
    with_key.add(&prefix(b"", 1, Some("k")));
    let job = prefix(&[1; 99_999], 512, Some("k"));
    assert!(with_key.offer(&job, 0).worth > with_prompt.offer(&job, 0).worth);
}

#[test]
fn only_prompts_that_stay_in_use_are_remembered() {
    let one = |first: u64| PrefixHashes { marks: Vec::from_iter(first..first + 100), key: None };
    let mut seen = Seen::default();
    for number in 1..2500 {
        seen.add(&one(number * 100));
        if number % 500 == 0 {
            seen.add(&one(0));
        }
    }
    assert_eq!([0, 100].map(|first| seen.offer(&one(first), 0).worth > 0), [true, false]);
}

#[test]
fn a_shared_prefix_wins_until_its_load_is_too_far_ahead() {
    let cases: [(&[(usize, usize)], usize); 8] = [
        (&[(0, 3), (0, 2), (0, 2)], 1),
        (&[(0, 2), (64, 2)], 1),
        (&[(0, 2), (64, 3)], 0),
        (&[(0, 0), (90_000, 4)], 1),
        (&[(0, 0), (90_000, 5)], 0),
        (&[(0, 100), (90_000, 154)], 1),
        // What all have is no reason to choose one.
        (&[(90_000, 5), (90_064, 6)], 0),
        (&[(0, 0), (9000, 9), (4000, 2), (4000, 1)], 3),
    ];
    for (offers, expected) in cases {
        let offers = Vec::from_iter(offers.iter().map(|&(worth, load)| Offer {
            worth,
            is_shared: true,
            load,
        }));
        assert_eq!(choose(&offers), Some(expected), "{offers:?}");
    }
}

#[test]
fn a_conversation_bears_more_load_than_a_prefix_that_many_share() {
    let (system, mut seen) = ([1; 4096], Seen::default());
    let job = |user: u8, turns: usize| {
        prefix(&[&system[..], &vec![user; 1000 * turns]].concat(), 64, None)
    };
    (2..7).for_each(|user| seen.add(&job(user, 1)));
    let idle = Seen::default().offer(&job(2, 2), 0);
    let bearable = [job(2, 2), job(9, 1)].map(|job| seen.offer(&job, 0).bearable_load(idle));
    assert_eq!(bearable, [16, 4]);
}
