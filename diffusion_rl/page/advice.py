"""What the page tells a person about where they stand."""

from collections.abc import Sequence

from diffusion_rl.critic.standing import clicked, trend
from diffusion_rl.critic.store import Round

_PATIENT_ROUNDS = 4
_MOST_SHARE_TO_LEARN_FROM = 0.8


def advice(rounds: Sequence[Round], lacks_taste: bool, reads_text: bool) -> str:
    rated = clicked(rounds)
    remedies = "bring examples of it, or change the prompt" if reads_text else "or bring examples of it"
    if not rated:
        return "Click the pictures that you like, even if they only come near to what you want. Then send the round."
    if not any(rating.liked for saved in rated for rating in saved.ratings):
        return f"You have liked nothing yet. Click what comes nearest to what you want, {remedies}."
    if lacks_taste:
        among = "some pictures of one prompt" if reads_text else "some pictures"
        return f"There is nothing to learn from yet. In a round, like {among} and leave the others."
    shares = trend(rated)
    if shares is None:
        return "One round is too few to tell whether your liked share is rising."
    if shares.latest >= _MOST_SHARE_TO_LEARN_FROM:
        return f"You like most pictures now: {shares}. Make the LoRA, or be stricter to go further."
    if shares.is_rising:
        return f"Your liked share is rising: {shares}. Go on, or make the LoRA."
    if shares.latest - shares.first > shares.stderr:
        return f"Your liked share seems to be rising: {shares}. Go on, and the next round will tell."
    if len(rated) < _PATIENT_ROUNDS:
        return f"It is too early to tell whether your liked share is rising: {shares}."
    return (
        f"Your liked share is not clearly rising: {shares}. That is fine if you have become stricter. "
        f"If not, click for one thing at a time, {remedies}."
    )
