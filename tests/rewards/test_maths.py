import pytest
from rewards.helpers import attempt, grade_with

from rlx.rewards.config import RewardConfig
from rlx.rewards.maths import grade_math, is_equivalent

# The answer given, and the answer expected.
SAME = r"""
    0.5  |  \frac12
    1/3  |  0.333333
    x=5  |  5
    5  |  x=5
    1,000  |  1000
    \$18  |  18
    18 \text{ dollars}  |  18
    18.00  |  18
    \dfrac{3}{4}  |  0.75
    2\sqrt{2}  |  \sqrt{8}
    (1,2)  |  \left( 1, 2 \right)
    1,-2  |  -2,1
    B  |  \text{(B)}
    (B)  |  \text{(B)}
    east  |  \text{east}
    90  |  90^\circ
    50\%  |  50
    50\%  |  0.5
    y=3+2x  |  y = 2x + 3
    p(x)=x^3+3x-6  |  x^3+3x-6
    204  |  204_5
    4210_5  |  4210_{5}
    6.72\times10^{-5}  |  .0000672
    007  |  7
    7  |  007
    025  |  25
    [-2,7]  |  x \in [-2,7]
    \frac{9}{5}  |  1\frac{4}{5}
    10080  |  10,\!080
    x=1, x=2  |  1,2
    (x,y)=(1,2)  |  (1,2)
    2^{-99}  |  \frac{1}{2^{99}}
    \text{Evelyn}  |  Evelyn
    evelyn  |  \text{Evelyn}
    \textbf{18}  |  18
    \text{18}  |  18
    18.  |  18
    1e3  |  1000
    18 dollars  |  18
    \frac{\sqrt3}{3}  |  \frac{1}{\sqrt3}
    New York  |  \text{New York}
    Yes  |  yes
    3, 5, 7  |  3,5,7
    15  |  15\mbox{ cm}^2
    864 \text{ square inches}  |  864 \mbox{ inches}^2
    5.4  |  5.4 \text{ cents}
    \frac{270}{7}  |  \frac{270}7\text{ degrees}
    2\pi \text{ cm}  |  2\pi
    12\,\text{cm}  |  12
    1 000  |  1000
    1\,000  |  1000
    1{,}000  |  1000
    0.00001  |  1e-05
    \text{B}  |  \text{(B)}
    \textbf{(B)}  |  B
    \sqrt{2}+\sqrt{3}  |  \sqrt{5+2\sqrt6}
    \sin(\pi/6)  |  \frac12
    \log_2 8  |  3
    \infty  |  +\infty
    \begin{pmatrix} 1/2 \\ 1\end{pmatrix}  |  \begin{pmatrix} 0.5 \\ 1 \end{pmatrix}
    (2,+\infty)  |  (2,\infty)
    x^2+2x+1  |  (x+1)^2
    \$1,250.50  |  1250.5
    18 \text{ dollars per day}  |  18
    -\$5  |  -5
    3 \text{ and } 5  |  3,5
    12.5\%  |  \frac18
    \frac{1}{2}  |  \frac{2}{4}
    30^{\circ}  |  30
    \cos^2 1+\sin^2 1  |  1
    \binom{5}{2}  |  10
    1,2,1  |  1,1,2
    0.5,2,\frac12  |  \frac12,\frac12,2
    1 \pm \sqrt2  |  1+\sqrt2, 1-\sqrt2
    x = \pm 2  |  2,-2
    x=1,1,2  |  1,1,2
    x \in \{1,2\}  |  1,2
    2 \text{ candy}  |  2 \text{ candies}
    YES  |  yes
    \text{Paris.}  |  Paris
    \text{são paulo}  |  São Paulo
    \text{北京}  |  北京
    \text{New}~\text{York}  |  New York
    \text{St. Louis}  |  St. Louis
    \text{World War 2}  |  World War 2
    \text{AT\&T}  |  AT&T
    \text{2024-01-05}  |  2024-01-05
    A \text{ and } C  |  C, A
    yx  |  xy
    3 1/2  |  3.5
    2(3)  |  6
    €5  |  5
    30°  |  30
    2√2  |  \sqrt8
    5 \text{ ft}  |  5 \text{ feet}
    5 \text{ min}  |  5 \text{ minutes}
    5 \text{ m}  |  5 \text{ metres}
    5 \text{ in}^2  |  5 \text{ square inches}
"""
DIFFERENT = r"""
    \frac{1}{2^{99}}  |  \frac{1}{2^{98}}
    \frac{1}{2004!}  |  \frac{1}{2006!}
    \frac{1}{10000000}  |  \frac{1}{20000000}
    0.0000001  |  0.0000002
    0.0000001  |  0
    0  |  \frac{1}{2^{99}}
    10^{-20}  |  2\cdot10^{-20}
    e^{-100}  |  e^{-101}
    .0000671  |  .0000672
    7  |  3, 5, 7
    3, 5, 7  |  7
    1,2,3  |  3
    3  |  1,2,3
    (1,2)  |  (2,1)
    2,1  |  (1,2)
    (3,2,1)  |  (1,2,3)
    0  |  5x - 7y + 11z + 4 = 0
    2x+3  |  y = 2x + 3
    y = 2x + 3  |  2x+3
    x+y=5  |  5
    2+3=5  |  5
    5  |  2+3=5
    1 \text{ or } 2  |  2
    1 or 2  |  2
    2 \text{ or } 1  |  2
    2 \text{ or maybe 3}  |  2
    \text{not } 2  |  2
    204_6  |  204_5
    \text{seat}  |  \text{east}
    seat  |  east
    2  |  2k
    2m  |  2
    2  |  2m
    3  |  3s
    2k  |  2k+2
    5  |  5i
    5  |  5!
    -5  |  5
    18 19  |  19
    1 2  |  3
    1 2  |  12
    2  |  2\pi
    3.14  |  \pi
    0.33  |  1/3
    [1,2]  |  (1,2)
    x<5  |  5
    x>5  |  x<5
    y=5  |  x=5
    \infty  |  5
    \frac{1}{0}  |  5
    \text{(A)}  |  \text{(B)}
    A, B  |  B
    1000001  |  1000000
    1000000.1  |  1000000
    5 \text{ million}  |  5
    12:30  |  2:5
    x=x  |  y = 2x + 3
    0=0  |  y = 2x + 3
    1=1  |  x=5
    x=1,y=2  |  x=2,y=1
    5}\boxed{6  |  5
    1+\sqrt{19}  |  1 \pm \sqrt{19}
    5^2  |  5
    5\text{ cm}^2+1  |  5
    \frac{1}{3}  |  \frac{333333333333333333}{1000000000000000000}
    \sqrt{10^{40}+1}  |  10^{20}
    1,2  |  12
    9%  |  9.5
    50\%  |  0.5\%
    2 \text{ apples no wait } \frac{7}{2}  |  2
    \frac{0}{0}  |  1
    (1,2)=(1,2)  |  3
    \{\}  |  3
    x=\begin{pmatrix}1\\2\end{pmatrix}  |  3
    x=\{1,2\}  |  3
    3 \text{ pm}  |  3 \text{ am}
    \int_0^1 x dx = y  |  3
    a=b=c  |  3
    \sum_{i=1}^{n} i  |  3
    x \ne 3  |  3
    3 \approx 3.1  |  3.1
    0^{-1}  |  3
    x+y=1,x-y=2  |  1,2
    5 \text{ cm}  |  5 \text{ m}
    x \text{ is even}  |  x \text{ is odd}
    1,1,2  |  1,2
    1,2  |  1,1,2
    1,2,2  |  1,1,2
    x=1,1,2  |  1,2
    5,5  |  5
    on  |  no
    act  |  cat
    yes, yes  |  yes
    2024-05-01  |  2024-01-05
    2018  |  2024-01-05
    2/4/2024  |  1/2/2024
    2(3)  |  5
    5 \quad 6  |  11
    5 \text{ thirds}  |  5
    5 \text{ is wrong}  |  5
    5 \text{ mm}  |  5 \text{ m}
    5 \text{ km}  |  5 \text{ kg}
    5 \text{ hours}  |  5 \text{ minutes}
    5 \text{ square feet}  |  5 \text{ square miles}
    \sqrt{2 +1}  |  \sqrt{2}+1
"""


def pairs(table):
    return [line.strip().split("  |  ") for line in table.strip().splitlines()]


@pytest.mark.parametrize(("answer", "expected"), pairs(SAME))
def test_another_spelling_is_accepted(answer, expected):
    assert is_equivalent(answer, expected)


@pytest.mark.parametrize(("answer", "expected"), pairs(DIFFERENT))
def test_a_near_miss_is_wrong(answer, expected):
    assert not is_equivalent(answer, expected)


@pytest.mark.parametrize(
    ("text", "verdict", "answer"),
    [
        (r"First \boxed{3}, but no: $\boxed{\frac{8}{2}}$. Check: 5.", "passed", r"\frac{8}{2}"),
        (r"\boxed{4}, or rather \boxed{3}", "wrong", "3"),
        (r"\boxed{\{4\}, \{5\}}", "wrong", r"\{4\}, \{5\}"),
        (r"$\boxed 4$", "passed", "4"),
        (r"\boxed{4}. Wait, it is \boxed{\frac{1", "no_answer", None),
        (r"\boxed{}", "no_answer", None),
        ("It could be 1, 2, 3 or 4", "no_answer", None),
    ],
)
def test_the_last_box_counts_and_is_stored(text, verdict, answer):
    grade = grade_math(text, "4")
    assert (grade.verdict, grade.answer, grade.reward) == (verdict, answer, float(verdict == "passed"))


def test_an_answer_too_large_to_compute_times_out_and_the_next_is_graded():
    attempts = [attempt(rf"\boxed{{{answer}}}", kind="math", answer="3") for answer in ("9^{9^{9}}", "3")]
    grades = grade_with(RewardConfig(deadline=1), *attempts, workers=1)
    assert [(grade.verdict, grade.reward) for grade in grades] == [("timeout", 0), ("passed", 1)]
