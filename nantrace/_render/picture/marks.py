"""Draws the lines and the marks of the charts."""

from ..style import BLUE, GREEN, INK, OCHRE, RULE, VERMILION

BOLD, END, MIDDLE = 'font-weight="bold"', 'text-anchor="end"', 'text-anchor="middle"'


def line(x1: float, y1: float, x2: float, y2: float, colour: str, dash: str = "") -> str:
    dashed = f' stroke-dasharray="{dash}"' if dash else ""
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"{dashed}/>'


def plot_area(left: float, top: float, right: float, bottom: float) -> str:
    return f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}" fill="none" stroke="{RULE}"/>'


def dot(x: float, y: float, colour: str = BLUE) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{colour}"/>'


def hollow_dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="none" stroke="{BLUE}"/>'


def large_dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4.5" fill="{VERMILION}"/>'


def diamond(x: float, y: float) -> str:
    return f'<path d="M{x:.1f},{y - 3.4:.1f}l3.4,3.4l-3.4,3.4l-3.4,-3.4z" fill="none" stroke="{GREEN}"/>'


def cross(x: float, y: float) -> str:
    return f'<path d="M{x - 2.5:.1f},{y - 2.5:.1f}l5,5m0,-5l-5,5" stroke="{VERMILION}" stroke-width="1.3"/>'


def triangle(x: float, y: float) -> str:
    return f'<path d="M{x:.1f},{y - 5:.1f}l5,9h-10z" fill="{GREEN}"/>'


def square(x: float, y: float) -> str:
    return f'<path d="M{x - 4:.1f},{y - 4:.1f}h8v8h-8z" fill="{INK}"/>'


def upright_bar(x: float, y: float) -> str:
    return f'<path d="M{x:.1f},{y - 4.5:.1f}v9" stroke="{OCHRE}" stroke-width="2"/>'
