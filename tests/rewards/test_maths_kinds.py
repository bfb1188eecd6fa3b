"""Each kind of answer that graders get wrong, with the near misses that must stay wrong."""

# ruff: noqa: RUF001
import json

import pytest
from needs import shared

from rlx.rewards.maths import grade_math

# The answer given, == or !=, the answer expected, and after ? the question.
ANSWERS = r"""
    r - R  !=  R - r
    -r + R  ==  R - r
    r  !=  R
    \text{r}  !=  R
    \frac{M}{m}  !=  \frac{m}{M}
    mgh  !=  Mgh
    Ma  !=  ma
    2rh  !=  2Rh
    mr - MR  !=  MR - mr
    nrt  !=  nRT
    r_1  !=  R_1
    (r_1, R_1)  !=  (R_1, r_1)
    \omega  !=  \Omega
    e  !=  E
    \pi (r^2 - R^2)  !=  \pi (R^2 - r^2)
    \pi (R - r)(R + r)  ==  \pi R^2 - \pi r^2
    \frac{GmM}{r^2}  ==  \frac{GMm}{r^2}
    2 X + 1  !=  2x + 1
    TUESDAY  ==  Tuesday
    No  ==  no
    odd  ==  Odd
    (\text{Yes}, 3)  ==  (\text{yes}, 3)
    y = 5, x = 2  !=  (5, 2)
    y = 5, x = 2  ==  (2, 5)
    y = 5 \text{ and } x = 2  !=  5, 2
    (2, 5)  ==  y = 5, x = 2
    (5, 2)  !=  y = 5, x = 2
    (y, x) = (4, 1)  ==  x = 1, y = 4
    (y, x) = (4, 1)  ==  (1, 4)
    (y, x) = (1, 4)  !=  (x, y) = (1, 4)
    c = 3,\ a = 1,\ b = \frac12  ==  (1, 0.5, 3)
    c = 3, a = 1, b = 2  !=  (3, 1, 2)
    a = 1, b = 2  !=  x = 1, y = 2
    x = 1, y = 2, z = 3  !=  (1, 2)
    x = 1, y = 2  !=  2
    x = 1, y = 2  !=  [1, 2)
    (y = 2; x = 1)  ==  (1, 2)
    \begin{cases} y = 2 \\ x = 1 \end{cases}  ==  (1, 2)
    \theta = \pi, r = 3  ==  (3, \pi)
    x_2 = 1, x_1 = 4  ==  (4, 1)
    x_1 = 5, x_2 = 2  ==  2, 5
    (x, y) = (3, 4), (1, 2)  ==  (1, 2), (3, 4)
    (y, x) = (3, 4), (1, 2)  !=  (1, 2), (3, 4)
    x = 3, y = 4 \text{ or } x = 1, y = 2  ==  (1, 2), (3, 4)
    x = 1, y = 4 \text{ or } x = 3, y = 2  !=  x = 1, y = 2 \text{ or } x = 3, y = 4
    [2, 4, 6, 8]  !=  [2, 4; 6, 8]
    [2, 6; 4, 8]  !=  [2, 4; 6, 8]
    [1, 2; 3, 4; 5, 6]  !=  [1, 2, 3; 4, 5, 6]
    [2 4; 6 8]  ==  [2, 4; 6, 8]
    [[2, 4], [6, 8]]  ==  [2, 4; 6, 8]
    [[2 4] [6 8]]  ==  [2, 4; 6, 8]
    [[6, 8], [2, 4]]  !=  [[2, 4], [6, 8]]
    ((2, 4), (6, 8))  ==  \begin{bmatrix} 2 & 4 \\ 6 & 8 \end{bmatrix}
    A = \begin{bmatrix} 2 & 4 \\ 6 & 8 \\ \end{bmatrix}  ==  [2, 4; 6, 8]
    \left(\begin{array}{cc} 2 & 4 \\ 6 & 8 \end{array}\right)  ==  [2, 4; 6, 8]
    2\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}  ==  \begin{pmatrix} 2 & 4 \\ 6 & 8 \end{pmatrix}
    \begin{vmatrix} 2 & 4 \\ 6 & 8 \end{vmatrix}  !=  [2, 4; 6, 8]
    [7 5 2]  !=  [2 5 7]
    14  !=  [2 5 7]
    [2, 5, 7]  ==  [2 5 7]
    [2 -1 4]  ==  (2, -1, 4)
    [1 200 3]  ==  [1, 200, 3]
    [2; 5; 7]  !=  [2 5 7]
    (1, 2)  ==  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    (2, 1)  !=  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \langle 1, 2 \rangle  ==  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \langle 1, 2, 3 \rangle  ==  (1, 2, 3)
    [1, 2]^T  ==  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \begin{pmatrix} 1 & 2 \end{pmatrix}  !=  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \{1, 2\}  !=  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    (1, 2, 3, 4)  !=  \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}
    (1; 2)  ==  (1, 2)
    (x + 1)  ==  1 + x
    (2 x, 3 y)  ==  (2x, 3y)
    (a b, c)  ==  (ab, c)
    (x -1)  ==  x - 1
    4 > x  ==  (-\infty, 4)
    x \le 4  !=  (-\infty, 4)
    x > 4  !=  (-\infty, 4)
    (-\infty, 4]  ==  x \leqslant 4
    x ≥ \frac12  ==  [0.5, +\infty)
    x >= -\sqrt{8}  ==  [-2\sqrt2, ∞)
    6 > x \geq -1  ==  [-1, 6)
    -1 < x \le 6  !=  [-1, 6)
    x \ge -1 \text{ and } x < 6  ==  [-1, 6)
    x \ge -1 \text{ or } x < 6  !=  [-1, 6)
    -1 < x > 6  !=  (-1, 6)
    \{x \mid -1 \le x < 6\}  ==  [-1, 6)
    \left\{ t \in \mathbb{R} : t > 2 \right\}  ==  x > 2
    \{x | x > 2\}  ==  \{y : 2 < y\}
    \{x \in \mathbb{Z} : x > 2\}  !=  (2, \infty)
    \{x \mid x^2 > 4\}  !=  (-\infty, -2) \cup (2, \infty)
    x \in (2, \infty)  ==  x > 2
    x > 3, x < -3  ==  (-\infty, -3) \cup (3, \infty)
    x > 3  !=  (-\infty, -3) \cup (3, \infty)
    x < -3 \text{ and } x > 3  !=  (-\infty, -3) \cup (3, \infty)
    x < 3 \text{ or } x < 4  !=  (-\infty, 4)
    x < 4, x < 5  !=  (-\infty, 4)
    x = 1 \text{ or } x \ge 3  ==  \{1\} \cup [3, \infty)
    x \neq 3  ==  (-\infty, 3) \cup (3, \infty)
    \mathbb{R} \setminus \{3\}  ==  x \ne 3
    x > 0, x \ne 1  ==  (0, 1) \cup (1, \infty)
    x \in \mathbb{R}  ==  (-\infty, \infty)
    x > a  ==  (a, \infty)
    y < 4  !=  x < 4
    1, 2  !=  1 < x < 2
    1 < x < 2  !=  1, 2
    2x + 1 < 11  !=  x < 5
    2x < 10  !=  x < 5
    |x| < 3  !=  -3 < x < 3
    x < 2x - 5  !=  x > 5
    2x + 1 = 11  !=  x = 5
    y - 2x > 1  ==  y > 2x + 1
    (B)  ==  B  ?  (A) 7 (B) 12 (C) 34
    b  ==  B  ?  (A) 7 (B) 12 (C) 34
    b  !=  B
    B) 12  ==  B  ?  A) 7 B) 12 C) 34
    \text{B. Paris}  ==  B  ?  A. Rome B. Paris C. Oslo
    \text{Choice (C): } 34  ==  C  ?  (A) 7 (B) 12 (C) 34. Answer with a letter.
    \mathbf{B}  ==  \text{(B)}
    \text{Option B}  ==  B
    \textbf{(B)}\ 12  ==  B
    12 \text{ (B)}  ==  B  ?  (A) 7 (B) 12 (C) 34
    12  ==  B  ?  (A) 7 (B) 12 (C) 34
    \textbf{(B) } \frac12  ==  0.5  ?  $\textbf{(A)}\ 1 \qquad \textbf{(B)}\ \frac{1}{2}$
    \text{(C) A and B}  ==  C  ?  (A) 7 (B) 12 (C) A and B
    B  ==  (B) 12
    7  !=  B  ?  (A) 7 (B) 12 (C) 34
    (B) 7  !=  B  ?  (A) 7 (B) 12 (C) 34
    (A) 12  !=  B  ?  (A) 7 (B) 12 (C) 34
    (B), (C)  !=  B  ?  (A) 7 (B) 12 (C) 34
    BC  !=  B  ?  (A) 7 (B) 12 (C) 34
    \text{(B) 12 or (C) 34}  !=  B  ?  (A) 7 (B) 12 (C) 34
    \text{(B) or (C)}  !=  B
    \text{not B}  !=  B
    B + 1  !=  B
    (B)^2  !=  B
    C, A  ==  A, C  ?  (A) 7 (B) 12 (C) 34
    A  !=  A, C  ?  (A) 7 (B) 12 (C) 34
    A  !=  A and C  ?  (A) 7 (B) 12 (C) 34
    A  !=  A + B  ?  (A) 7 (B) 12 (C) 34
    b  !=  B  ?  Find the larger of (a) the base $b$ and (b) the base $B$.
    14  ==  14 (pencils)
    14 \text{ (square feet)}  ==  14
    7  ==  7 (m)
    60 [km/h]  ==  60
    14 \text{ pencils}  ==  14 (pencil)
    15  !=  14 (pencils)
    3  !=  3 (n + 1)
    3  !=  3 (n)
    3  !=  3 (xy)
    3  !=  3(m)
    3  !=  3 (m - n)
    5  !=  5 (million)
    2  !=  2 (\sin x)
    30 Ω  ==  30
    30\,\Omega  ==  30 \text{ ohms}
    30\,\text{k}\Omega  !=  30\,\Omega
    4.7\,\mu\text{F}  ==  4.7
    25^\circ\text{C}  ==  25
    25 °C  ==  25 \text{ degrees Celsius}
    25^{\circ} F  !=  25^\circ C
    9.8\,\text{m}/\text{s}^2  ==  9.8
    9.8 m/s²  ==  9.8 \mathrm{~m} \cdot \mathrm{s}^{-2}
    9.8 \text{ metres per second squared}  ==  9.8 \text{ m/s}^2
    9.8 \text{ m/s}  !=  9.8 \text{ m/s}^2
    8\ \mathrm{kg\,m\,s^{-1}}  ==  8
    8 \text{ kg} \cdot \text{m/s}  ==  8
    3 \frac{\text{m}}{\text{s}}  ==  3
    3 \times 10^8 \text{ m/s}  ==  300000000
    60 \text{ mph}  ==  60 \text{ miles per hour}
    60 km/h  !=  60 km/s
    5 \text{ cm}^2  !=  5 \text{ cm}^3
    12\,V  ==  12
    12 V  ==  12  ?  How many volts?
    2 m  !=  2  ?  A mass $m$ falls 3 metres.
    2mg  !=  2
    2 \omega  !=  2
    2 \mu  !=  2
    5 \text{ cm} + x  !=  5
    2 \text{ m}, 5 \text{ m}  ==  5, 2
    |AB| = 13  ==  13
    13  ==  \overline{AB} = 13
    AB = 13 \text{ cm}  ==  13
    AB = \sqrt{169} = 13  ==  13
    AB = 12  !=  13
    AC = 13  !=  AB = 13
    m\angle ABC = 40^\circ  ==  40
    ∠A = 40°  ==  40^\circ
    S_{n} = n^2  ==  n \cdot n
    a_{10} = 32  ==  32
    \frac{dy}{dx} = 2x  ==  2x
    \frac{\mathrm{d}^2y}{\mathrm{d}x^2} = 6x  ==  6x
    y' = \cos x  ==  \cos x
    f^{-1}(x) = x - 1  ==  x - 1
    f'(x) = 2x  !=  f(x) = 2x
    f'(x) = 2x  ==  \frac{dy}{dx} = 2x
    P(X = 2) = \frac14  ==  0.25
    \text{Area} = 6  ==  6
    S_{\triangle ABC} = 6  ==  6
    A = \pi r^2  ==  \pi r^2
    \sin\theta = \frac35  ==  0.6
    \lim_{x \to 0} f(x) = 1  ==  1
    5 = x  ==  x = 5
    x + y = 5  ==  5  ?  Find $x+y$.
    x + y = 5  !=  5  ?  Find $x$.
    6  !=  xy = 6
    6  !=  x(x + 1) = 6
    25  !=  x^2 + y^2 = 25
    4x  !=  y^2 = 4x
    2\cos\theta  !=  r = 2\cos\theta
    2a_{n-1}  !=  a_n = 2a_{n-1}
    y = 6 - x  ==  x + y = 6
    0.1\overline{6}  ==  \frac16
    -1.\overline{27}  ==  -\frac{14}{11}
    0.\dot{1}4285\dot{7}  ==  \frac17
    0.(3)  ==  \frac13
    0.333\ldots  ==  \frac13
    0.\bar3  ==  \frac13
    0.\overline{6}  !=  0.6
    0.\overline{16}  !=  \frac16
    10⁻³  ==  0.001
    x¹⁰  ==  x^{10}
    2³  !=  23
    ¾  ==  0.75
    2½  ==  2.5
    2½  !=  1
    √(x+1)  ==  \sqrt{x+1}
    ∛8  ==  2
    −2π  ==  -2\pi
    a₁ + a₂  ==  a_2 + a_1
    \mathrm{e}^{2}  ==  e^2
    2 + 3\mathrm{i}  ==  3i + 2
    2\mathrm{e}  !=  2
    2\mathrm{i}  !=  2
    \operatorname{ln} 2  ==  \ln 2
    ∅  ==  \{\}
    \varphi + \varepsilon  ==  \epsilon + \phi
    \varnothing  !=  0
    \{\varnothing\}  !=  \emptyset
    1, 0  !=  1,000
    234, 1  ==  $1$,$234$
    5\text{k}  !=  5
    5 \text{ K}  ==  5  ?  What is the temperature in kelvin?
    5\text{K}  !=  5  ?  How many dollars?
    5\text{M}  !=  5
    5 \text{ M}  ==  5  ?  What is the molar concentration?
    5\text{B}  !=  5
    5 \text{ bn}  !=  5
    5 \text{ grand}  !=  5
    5 \text{ lakh}  !=  5
    5 \text{ halves}  !=  5
    5 halves  !=  5
    5 (halves)  !=  5
    5 \text{ sixths}  !=  5
    5 \text{ eighths}  !=  5
    1 \text{ third}  !=  1
    5 \text{ hundredths}  !=  5
    5 \text{ dozens}  !=  5
    5 \text{ tens}  !=  5
    3 \text{ quarters}  !=  3
    3 \text{ quarters}  ==  3  ?  How many quarters has she?
    5 \text{ halves}  ==  5  ?  How many halves are in 2.5?
    5 \text{ million}  !=  5  ?  A town has 2 million people and gains 3. How many are there?
    5 \text{ times two}  !=  5
    5 \text{ times}  ==  5
    5 \text{ point five}  !=  5
    5 \text{ over n}  !=  5
    5 \text{ at least}  !=  5
    5 \text{ more apples}  ==  5
    5 \text{ doubled}  !=  5
    5 \text{ below zero}  !=  5
    5 \text{ negative}  !=  5
    5 \text{ to ten}  !=  5
    5\text{n}  !=  5
    5\mathrm{a}  !=  5
    5 \text{ g}  ==  5
    5 \text{ t}  ==  5  ?  How many tonnes?
    5 \text{ km}  ==  5
    5 \text{ per mille}  !=  5
    5 \text{ root two}  !=  5
    5 \text{ cm}  !=  5 \text{ kg}
    5 \text{ dollars}  !=  5 \text{ cents}
    \$5  !=  5 \text{ cents}
    5 \text{ red balls}  !=  5 \text{ blue balls}
    5 \text{ m north}  !=  5 \text{ m south}
    5 \text{ apples}  ==  5 \text{ red apples}
    30^\circ  !=  30 \text{ radians}
    30^\circ  ==  30 \text{ degrees}
    5\%  !=  5 \text{ cm}
    \text{18 dollars}  ==  18
    \text{\$18}  ==  18
    \textbf{18 dollars}  ==  18
    \text{1,250 square feet}  ==  1250
    \text{-2.5 m/s}  ==  -2.5
    \text{3/4 cup}  ==  0.75
    \text{50\%}  ==  50
    18  ==  \text{18 dollars}
    \mathrm{18\,cm}  ==  18
    \text{18 million}  !=  18
    \text{18 or 19}  !=  18
    \text{5 halves}  !=  5
    \text{19 dollars}  !=  18
    \text{18 cents}  !=  18 \text{ dollars}
    \text{4 May}  !=  \text{4 June}
    \text{5 pm}  !=  \text{5 am}
    \text{x = 5}  ==  5
    \mathbf{18}  ==  18
    \mathbf{18} \text{ dollars}  ==  18
    \textbf{18} \text{ dollars}  ==  18
    18 \text{ dollars.}  ==  18
    18 cups  ==  18
    18 pens  ==  18
    x=3=5  !=  5
    x=3=5  !=  3
    x=3=5  !=  x=5
    3=5  !=  5
    3=x=5  !=  5
    x = 2 + 2 = 5  !=  5
    x = 2 + 3 = 5  ==  5
    x = y = 5  ==  5
    AB = CD = 5  ==  5
    A = \pi r^2 = 9\pi  ==  9\pi
    x = \frac13 = 0.33  !=  0.5
    x = \frac{10}{2} = 5 \text{ cm}  ==  5
    x = 3 = 5, y = 2  !=  (5, 2)
    x + y = 3 = 5  !=  5  ?  Find $x+y$.
    f(2) = 3 = 5  !=  5
    p = \frac12 = 50\%  ==  50\%
    x = 3 \approx 5  !=  5
    3 \approx 5  !=  5
    x \ne 5  !=  5
    x > 5  !=  5
    x \le 5  !=  5
    x = 3 \Rightarrow x = 5  !=  3
    x < 3 = 5  !=  5
    x = \pm 5  !=  5
    x = 5 \text{ or } x = 3  !=  5
    x^2 = 5  !=  5
    |x| = 5  !=  x = 5
    2x = 5  !=  5
    y = 5  !=  x = 5
    -x = 5  !=  5
    \sin x = 5  !=  x = 5
    \angle B = 40^\circ  !=  \angle A = 40^\circ
    a_{n+1} = 3n  !=  a_n = 3n
    f(3) = 5  !=  f(2) = 5
    \{1,2\}  !=  (1,2)
    (1,2)  !=  \{1,2\}
    \{2,1\}  !=  (1,2)
    \{1,2\}  !=  [1,2]
    [1,2]  !=  \{1,2\}
    [1,2)  !=  \{1,2\}
    \{1,2,3\}  !=  (1,2,3)
    (1,2,3)  !=  \{1,2,3\}
    \left\{ 1, 2 \right\}  !=  \langle 1, 2 \rangle
    x \in \{1,2\}  !=  (1,2)
    \{1,2\}  !=  x \in (1,2)
    \{1,2\}  !=  x = 1, y = 2
    x = 1 \text{ or } x = 2  !=  (1,2)
    1 \text{ or } 2  !=  (1,2)
    1, 2  !=  [1,2]
    1, 2  !=  (1,2]
    (1,2)  !=  [1,2]
    \{(1,2)\}  !=  \{1,2\}
    \{\{1,2\},\{3,4\}\}  !=  \{(1,2),(3,4)\}
    \{(3,4),(1,2)\}  ==  (1,2),(3,4)
    (2,1),(3,4)  !=  (1,2),(3,4)
    (1,2),(3,4)  !=  1,2,3,4
    \{2,1\}  ==  1,2
    \{5\}  ==  5
    \{(1,2)\}  ==  (1,2)
    \pm 1  !=  (-1,1)
    (1,1)  !=  1
    (1,2)  !=  1 \text{ or } 2
    x = 1, x = 2  !=  (1,2)
    x_1 = 1, y_1 = 2  !=  (2, 1)
    b = 1, a = 2  ==  (2, 1)
    (a, b) = (2, 1)  !=  b = 2, a = 1
    x: 2, y: 1  !=  (1, 2)
    x = 2 \quad y = 1  ==  (2, 1)
    y = 2 \quad x = 1  !=  (2, 1)
    \text{x} = 2, \text{y} = 1  ==  (2, 1)
    x = 1 \text{ or } y = 2  !=  (1, 2)
    A = 1, a = 2  !=  a = 1, A = 2
    V - v  !=  v - V
    T/t  !=  t/T
    \Delta  !=  \delta
    \Gamma + 1  !=  \gamma + 1
    \sqrt{R}  !=  \sqrt{r}
    F(x)  !=  f(x)
    N!  !=  n!
    a_N  !=  a_n
    2^N  !=  2^n
    x < A  !=  x < a
    \begin{pmatrix} a \\ A \end{pmatrix}  !=  \begin{pmatrix} A \\ a \end{pmatrix}
    R = 5  !=  r = 5
    I  !=  i
    5 \text{ MW}  !=  5 \text{ mW}
    \text{5 MW}  !=  \text{5 mW}
    \begin{bmatrix}1&2\\3&4\end{bmatrix}^T  !=  \begin{bmatrix}1&2\\3&4\end{bmatrix}
    \begin{bmatrix}1&2\\3&4\end{bmatrix}^{-1}  !=  \begin{bmatrix}1&2\\3&4\end{bmatrix}
    \begin{bmatrix}1&2\\3&4\end{bmatrix}  ==  [[1,2],[3,4]]
    [3,2,1]  !=  [1,2,3]
    [[1],[2]]  ==  (1,2)
    [[1,2]]  !=  [[1],[2]]
    [1 2]  !=  3
    [1 2]  !=  12
    2 \text{ or } 5  !=  [2 5]
    (3, \infty)  !=  x \ge 3
    x \in [1, 2)  ==  2 > x \ge 1
    x \notin (1, 2)  !=  (1, 2)
    x \not< 4  !=  x < 4
    x \ngtr 4  !=  x > 4
    (-\infty, 1) \cap (2, \infty)  !=  (-\infty, 1) \cup (2, \infty)
    (2, \infty) \cup (-\infty, 1)  ==  x < 1 \text{ or } x > 2
    x - 4 < 0  !=  (-\infty, 4)
    -x > -4  !=  x < 4
    x^2 \le 4  !=  [-2, 2]
    (x-1)(x-2) < 0  !=  (1, 2)
    (2, 1)  !=  1 < x < 2
    0 < \theta \le \frac{\pi}{2}  ==  (0, \pi/2]
    x<4  !=  4
    \text{B and C}  !=  B
    B/C  !=  B  ?  (A) 7 (B) 12 (C) 34
    A, B, C  !=  B  ?  (A) 7 (B) 12 (C) 34
    \text{B, c}  !=  B
    \text{(B) (C)}  !=  B
    \text{(B) is wrong}  !=  B
    \text{B) no, c)}  !=  B
    \text{The answer is B}  ==  B
    \text{[B]}  ==  B
    B.  ==  B
    \text{B: 12}  ==  B  ?  (A) 7 (B) 12 (C) 34
    \text{option (b)}  ==  B  ?  (A) 7 (B) 12 (C) 34
    \text{A dozen}  !=  A  ?  (A) 7 (B) 12 (C) 34
    \mathbb{B}  !=  C
    -B  !=  B
    0.\overline{9}  ==  1
    1.2\overline{34}  ==  \frac{611}{495}
    0.\overline{3}  !=  0.333
    x⁻¹  ==  \frac1x
    ⅓  ==  \frac13
    -1½  ==  -1.5
    ½x  ==  x/2
    3×10⁸  ==  300000000
    \mathrm{\pi}  ==  \pi
    \mathrm{i}\sqrt3  ==  i\sqrt{3}
    ５  ==  5
    5!  !=  5
    5^*  !=  6
    |{-5}|  ==  5
    \lfloor 5.5 \rfloor  ==  5
    \overline{z}  !=  z
    \overline{3+i}  !=  3+i
    5 \pm 1  !=  5
    5 + \ldots  !=  5
    5, \ldots  !=  5
    1, 2, 3, \ldots  !=  1, 2, 3
    5?  !=  6
    5 \\ 3  !=  5
    3 \quad 5  !=  8
    3 \\ 5  !=  8
    5_2  !=  6
    5\text{-}6  !=  5
    5 \to 6  !=  5
    5 \text{ (or six)}  !=  5
    5 (approx)  ==  5
    5‰  !=  5
    5\%  !=  500
    \cancel{5}  !=  5
    \phantom{-}5  !=  -5
    -\infty  !=  \infty
    2, 5  !=  2.5
    5; 2  ==  2, 5
    2, 5, 5  !=  2, 5
    \pm 2, \pm 3  ==  2, -2, 3, -3
    5\text{ab}  !=  5
    5\mathrm{xy}  !=  5
    5 \text{ pts}  ==  5
    5 \text{ cc}  ==  5
    A'  !=  A
    x' + 1  !=  x + 1
    y''  !=  y'
    f'(2)  !=  f(2)
    A'B  !=  AB'
    \theta'  !=  \theta
    a_1'  !=  a_1
    a_1'  !=  a_2'
    (fg)'  !=  fg
    f'(x) - f(x)  !=  f(x) - f'(x)
    f'(x) g(x) + f(x) g'(x)  ==  g'(x) f(x) + g(x) f'(x)
    f^{\prime}(x)  ==  f'(x)
    y″ + y = 0  ==  y + y'' = 0
    y' + y = 0  !=  y'' + y = 0
    A' = (1, 2)  ==  (1, 2)
    3 \text{ o'clock}  ==  3
    A^T  !=  A
    A^{T}  ==  A^\top
    5'  ==  5
    5'  !=  5^\circ
    5'  !=  5 \text{ degrees}
    5'  !=  5''
    5' 3''  !=  8
    5' 3''  ==  5'3''
    30^\circ 15'  !=  45
    30^\circ 15'  !=  15^\circ 30'
    30°15′  ==  30^{\circ} 15^{\prime}
    1:2:3  !=  1:3:2
    1:2:3  !=  1:6
    1 : 2 : 3  ==  1:2:3
    1 : \sqrt3 : 2  ==  1:\sqrt{3}:2
    4 : 5 : 6, 1 : 2 : 3  ==  1:2:3, 4:5:6
    4:6  ==  2:3
    5^\circ  !=  5\%
    \$5  !=  5\%
    \$5  ==  5
    \sin 30^\circ  !=  \sin 30
    \sin 30^\circ  ==  \frac12
    2\cos(20^\circ)  ==  2 \sin 70°
    \sin^2 20^\circ  !=  \sin^2 70^\circ
    \angle ABC  !=  \angle ACB
    \angle ABC  ==  \angle CBA
    \vec{a} \times \vec{b}  !=  \vec{b} \times \vec{a}
    \vec{a} \times \vec{b}  !=  \vec{a} \cdot \vec{b}
    \vec a \times \vec b  ==  \vec{a}\times\vec{b}
    5\ldots  !=  5
    \{1, \ldots, 5\}  !=  \{1, 5\}
    \{1, 2, \ldots, 5\}  ==  1, 2, \dots, 5
    1, 2, 3, ...  ==  1,2,3,\ldots
    1 + 2 + \cdots + n  ==  1+2+\dots+n
    (\pm 1, \mp 1)  !=  (\pm 1, \pm 1)
    \sin x^\circ  !=  \sin x
    \sin(30^\circ + 15^\circ)  !=  \sin 45
    \sin(30^\circ + 15^\circ)  ==  \frac{\sqrt2}{2}
    (1 + r)^T  !=  1 + r
    (1 + r)^T  ==  (r + 1)^{T}
    e^{T}  !=  e
    2\left(\frac12\right)  !=  2.5
    2\left(\frac12\right)  ==  1
    2\frac12  ==  2.5
    2[3]  !=  5
    2(3) + \pi  !=  5 + \pi
    2(3) + \pi  ==  6 + \pi
    (2)(3)(4)  ==  24
    2(3 + 4)  ==  14
    4\binom{4}{2}  !=  10
    4\binom{4}{2}  ==  24
    \binom{4}{2}\binom{3}{1}  ==  18
    \binom{4}{2}\binom{3}{1}  !=  9
    \log_2(8)  ==  3
    \frac12(4)  ==  2
    1 < 2  !=  2 < 3
    \pi > 3  ==  3 < \pi
    1 < 2 < 4  !=  \sqrt2 < 1.5 < \pi
    \sqrt2 < \frac32 < \pi  ==  \sqrt{2} < 1.5 < \pi
    3.141592\ldots  ==  3.141592
    \color{red}{5}  ==  5
    \textcolor{blue}{\frac{1}{2}}  ==  0.5
    \color{red}{5}  !=  6
    \underline{5}  ==  5
    x^{\underline{3}}  !=  x^3
"""
# A completion, with [...] for a box.
COMPLETIONS = r"""
    <think>[4]</think> It is 5.  !=  4
    So [4].</think> I give up.  !=  4
    <think>Surely [4]  !=  4
    <think>[3]</think> [3] <think>or [4]  !=  4
    <think>[3]</think>[4]  ==  4
    <thinking>[4]</thinking> It is 5.  !=  4
    <THINK>Surely [4]  !=  4
    <Thinking>[3]</Thinking>[4]  ==  4
    $[3]$ or $[4]$  !=  4
    $[4]$ or $[3]$  !=  4
    \([3]\), and \([4]\)  !=  4
    $$[3] \quad [4]$$  !=  4
    $[3] \text{ or } [4]$  !=  4
    **[3]**; **[4]**  !=  4
    [3][4]  !=  4
    [3] (or maybe [4])  !=  4
    [3], or it could be [4]  !=  4
    [3] cm or [4] cm  !=  4
    $x = [3]$ or $x = [4]$  !=  4
    \boxed{3 \text{ or } [4]}  !=  4
    [A] or [B]  !=  B
    \boxed{[4]}  ==  4
    [4] [4]  ==  4
    [\frac82] or [4]  ==  4
    Put it in []: [4]  ==  4
    [3]. No, [4]  ==  4
    [3], or rather [4]  ==  4
    [3], so the answer is [4]  ==  4
    [3], and the answer is [4]  ==  4
    $[3] \Rightarrow [4]$  ==  4
    $[1 + 3] = [4]$  ==  4
    [5] and [2]  ==  2, 5
    [2], [3], and [5]  ==  $5$,$3$,$2$
    [2], [3] and [5]  !=  2, 5
    [2] and [2]  !=  2, 5
    [2] and [2]  ==  2, 2
    (a) [2] (b) [5]  ==  2, 5
    $x = [2]$ or $x = [5]$  ==  2, 5
    [2, 5]  ==  \boxed{5} and \boxed{2}
    [5]  !=  \boxed{2}, \boxed{5}
    [1] and [3]. Wait, they are [2] and [5]  ==  2, 5
    $y = [5]$, $x = [2]$  ==  (2, 5)
    $y = [5]$, $x = [2]$  !=  (5, 2)
    [1], [234]  !=  1234
    [x < 1] or [x > 2]  ==  (-\infty, 1) \cup (2, \infty)
    <think>a</think>[4]<think>b</think> It is 5.  !=  4
    <think>[3]</think><answer>[4]</answer>  ==  4
    either [3] or else [4]  !=  4
    [3] or, alternatively, [4]  !=  4
    [3] / [4]  !=  4
    [3] vs [4]  !=  4
    [3] and/or [4]  !=  4
    [3] \text{, } [4]  !=  4
    [3] \lor [4]  !=  4
    [3] \; \vee \; [4]  !=  4
    [3] as well as [4]  !=  4
    [3] or possibly also [4]  !=  4
    [3] or approximately [4]  !=  4
    [3] or about [4]  !=  4
    [3] apples or [4]  !=  4
    [3] dollars, or [4] euros  !=  4
    \$[3] or \$[4]  !=  4
    [3]\% or [4]\%  !=  4
    [3]^\circ or [4]^\circ  !=  4
    [3] \newline [4]  !=  4
    [3] <br> [4]  !=  4
    [3] \enspace [4]  !=  4
    [3] — [4]  !=  4
    `[3]` or `[4]`  !=  4
    "[3]" or "[4]"  !=  4
    [3] \& [4]  !=  4
    [3] + [4]  !=  4
    [3] to [4]  !=  4
    [4] or []  !=  4
    [3] [] [4]  !=  4
    [3]. Oops, I meant [4]  ==  4
    [3]. Adding one gives [4]  ==  4
    [3] is wrong; it is [4]  ==  4
    [3]. Actually, [4]  ==  4
    [2] \& [5]  ==  2, 5
    [2] as well as [5]  ==  2, 5
    [2] cm and [5] cm  ==  2, 5
    $x_1 = [2]$, $x_2 = [5]$  ==  5, 2
    [2] or [5] or [7]  !=  2, 5
    [(1,2)] and [(3,4)]  ==  (3,4), (1,2)
    [1] or [2]  !=  (1, 2)
    [2] and [1]  !=  (1, 2)
"""


def rows(table):
    for line in table.strip().splitlines():
        given, sign, expected, *question = line.strip().split("  ")
        yield given, sign == "==", expected, "".join(question[1:])


@pytest.mark.parametrize(("given", "correct", "expected", "question"), list(rows(ANSWERS)))
def test_an_answer_is_read_as_people_mean_it(given, correct, expected, question):
    assert grade_math(rf"\boxed{{{given}}}", expected, question=question).correct == correct


@pytest.mark.parametrize(("text", "correct", "expected", "_"), list(rows(COMPLETIONS)))
def test_the_final_boxes_outside_the_reasoning_are_the_answer(text, correct, expected, _):
    assert grade_math(text.replace("[", r"\boxed{").replace("]", "}"), expected).correct == correct


def test_the_prompt_may_open_the_reasoning():
    assert grade_math(r"\boxed{4}", "4", prompt="assistant\n<think>\n").verdict == "no_answer"
    assert grade_math(r"</think>\boxed{4}", "4", prompt="assistant\n<think>\n").correct
    assert grade_math(r"\boxed{4}", "4", prompt="Reason in <think> tags.\nassistant\n").correct


@pytest.mark.parametrize(
    ("given", "expected", "task", "correct"),
    [
        ("four", "4", {"spellings": ["IV", "four"]}, True),
        ("3.24", "3.14", {"tolerance": 0.1}, True),
        ("3.25", "3.14", {"tolerance": 0.1}, False),
        (r"\pi, 1", "1, 3.1", {"tolerance": 0.1}, True),
        ("101", "100", {"tolerance": 2}, True),
        (r"\infty", "100", {"tolerance": 2}, False),
        ("(B) 81", "B", {"choices": ["48", "$81$"]}, True),
        ("(B) 48", "B", {"choices": ["48", "$81$"]}, False),
    ],
)
def test_the_tasks_own_fields_count(given, expected, task, correct):
    assert grade_math(rf"\boxed{{{given}}}", expected, **task).correct == correct


def test_the_shared_cases_get_the_verdicts_due():
    cases = list(map(json.loads, shared("cases/maths.jsonl").read_text().splitlines()))
    grades = [grade_math(case["completion"], case["answer"], question=case["question"]) for case in cases]
    assert [
        case["id"] for case, grade in zip(cases, grades, strict=True) if grade.correct != case["correct"]
    ] == []
